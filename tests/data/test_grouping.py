import collections

import numpy as np
import pytest

from fl_jax.data.grouping import balance_batches
from fl_jax.federated.cohorts.schedule import LocalSchedule


@pytest.mark.parametrize("keep_counts", [True, False])
@pytest.mark.parametrize("seed", range(15))
def test_every_utterance_is_used_as_often_as_before_and_no_step_grows(seed, keep_counts):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 30, rng.integers(1, 80))
    sizes, size = (np.ones(len(lengths)), 4) if keep_counts else (lengths, 60)
    work = {"steps": 9} if seed % 2 else {"epochs": 2}
    before = LocalSchedule(size, **work).batches(sizes, rng)
    after = balance_batches(before, lengths, keep_counts, rng)

    def described(batches):
        uses = collections.Counter(np.concatenate(batches))
        return uses, sorted(map(len, batches)) if keep_counts else len(batches)

    assert described(after) == described(before)
    assert max(lengths[batch].sum() for batch in after) <= max(lengths[b].sum() for b in before)


def test_a_full_step_and_a_short_one_become_two_alike_in_either_order():
    rng, lengths = np.random.default_rng(0), np.array([9, 1, 4, 4, 2])
    results = [balance_batches([[0, 1, 2, 3], [4]], lengths, False, rng) for _ in range(20)]
    assert {tuple(lengths[batch].sum() for batch in steps) for steps in results} == {(10, 10)}
    assert {0 in steps[0] for steps in results} == {True, False}
