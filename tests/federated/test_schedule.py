import collections
import itertools

import numpy as np
import pytest
from scipy import stats

from fl_jax.federated.cohorts.schedule import LocalSchedule
from fl_jax.privacy.seeds import Lots
from tests.data.waves import as_lists


def steps_of(schedule, sizes_by_client, seed=0):
    """For each id, its batches as indices into its own sizes."""
    counts = np.array(list(map(len, sizes_by_client.values())))
    sizes, lots = np.concatenate([*sizes_by_client.values()]), Lots(np.random.default_rng(seed))
    found = schedule.batches(np.array([*sizes_by_client]), counts, sizes.astype(int), lots)
    own = found._replace(examples=np.concatenate([*map(np.arange, counts)])[found.examples])
    return dict(zip(sizes_by_client, as_lists(own, len(counts)), strict=True))


def by_plain_loop(sizes, budget, steps=None, epochs=None):
    def filled(examples):
        batch = []
        for example in examples:
            if batch and sizes[[*batch, example]].sum() > budget:
                yield batch
                batch = []
            batch.append(example)
        yield batch

    if not len(sizes):
        return []
    if epochs or sizes.sum() <= budget:
        return list(filled(range(len(sizes)))) * (epochs or steps)
    return list(itertools.islice(filled(itertools.cycle(range(len(sizes)))), steps))


def random_clients(rng):
    return {int(n): rng.integers(1, 90, rng.integers(0, 30)) for n in rng.permutation(50)[:6]}


@pytest.mark.parametrize("seed", range(40))
def test_without_shuffling_the_batches_are_the_plain_loops(seed):
    rng = np.random.default_rng(seed)
    clients, budget = random_clients(rng), rng.choice([0.5, 40, 200.5, 1e30])
    work = {"steps" if seed % 2 else "epochs": int(rng.integers(1, 12))}
    found = steps_of(LocalSchedule(budget, shuffle=False, **work), clients)
    assert found == {n: by_plain_loop(sizes, budget, **work) for n, sizes in clients.items()}


@pytest.mark.parametrize("seed", range(20))
def test_a_client_uses_every_example_alike_whoever_else_is_drawn(seed):
    rng = np.random.default_rng(seed)
    sizes, budget = rng.integers(5, 90, rng.integers(1, 30)), rng.uniform(50, 400)
    found = []
    for schedule in (LocalSchedule(budget, epochs=3), LocalSchedule(budget, steps=7)):
        found.append(steps_of(schedule, {77: sizes})[77])
        assert steps_of(schedule, random_clients(rng) | {77: sizes})[77] == found[-1]
    by_epochs, by_steps = found
    assert sorted(np.concatenate(by_epochs)) == sorted([*range(len(sizes))] * 3)
    uses = np.bincount(np.concatenate(by_steps), minlength=len(sizes))
    assert len(by_steps) == 7
    assert uses.max() - uses.min() <= 1
    assert all(sizes[batch].sum() <= budget or len(batch) == 1 for batch in by_epochs + by_steps)


def test_every_order_is_as_likely_whatever_the_pass_or_the_neighbour_got():
    found = steps_of(LocalSchedule(3, epochs=2), dict.fromkeys(range(7200), np.ones(3)))
    by_pass = (str(found[n]) for n in found)
    by_neighbour = (str([found[n][0], found[n + 1][0]]) for n in range(0, 7200, 2))
    for pairs in (by_pass, by_neighbour):
        counts = list(collections.Counter(pairs).values())
        assert (len(counts), stats.chisquare(counts).pvalue > 0.001) == (36, True)
