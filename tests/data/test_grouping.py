import collections

import numpy as np
import pytest

from fl_jax.data.waves.grouping import balance_batches
from fl_jax.federated.cohorts.schedule import LocalSchedule, Minibatches
from fl_jax.privacy.seeds import Lots
from tests.data.waves import as_lists


@pytest.mark.parametrize("keep_counts", [True, False])
@pytest.mark.parametrize("seed", range(15))
def test_every_utterance_is_used_as_often_as_before_and_no_step_grows(seed, keep_counts):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 80, 3)
    lengths = rng.integers(1, 30, counts.sum())
    sizes, size = (np.ones_like(lengths), 4) if keep_counts else (lengths, 60)
    work = {"steps": 9} if seed % 2 else {"epochs": 2}
    before = LocalSchedule(size, **work).batches(np.arange(3), counts, sizes, Lots(rng))
    lots = rng.random(len(before.counts))
    after = balance_batches(before, lengths[before.examples], keep_counts, lots)

    def described(batches):
        uses = collections.Counter(np.concatenate(batches))
        return uses, sorted(map(len, batches)) if keep_counts else len(batches)

    for old, new in zip(as_lists(before, 3), as_lists(after, 3), strict=True):
        assert described(new) == described(old)
        assert max(lengths[batch].sum() for batch in new) <= max(lengths[b].sum() for b in old)


def test_a_full_step_and_a_short_one_become_two_alike_in_either_order():
    rng, lengths = np.random.default_rng(0), np.array([9, 1, 4, 4, 2])
    uneven = Minibatches(np.arange(5), np.array([4, 1]), np.zeros(2, int), np.zeros(2, int))
    results = [
        as_lists(balance_batches(uneven, lengths, False, rng.random(2)), 1)[0] for _ in range(20)
    ]
    assert {tuple(lengths[batch].sum() for batch in steps) for steps in results} == {(10, 10)}
    assert {0 in steps[0] for steps in results} == {True, False}
