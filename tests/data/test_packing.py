import numpy as np
import pytest

from fl_jax.data.packing import UtteranceSize, pack
from fl_jax.data.prefetch import Prefetcher
from fl_jax.speech.batch import Shape


@pytest.mark.parametrize("seed", range(20))
def test_packing_places_every_utterance_once_within_the_row(seed):
    rng = np.random.default_rng(seed)
    needs = [UtteranceSize(*rng.integers(1, (100, 30))) for _ in range(rng.integers(1, 40))]
    shape = Shape(1, 120, int(rng.integers(1, 6)), 40)
    rows = pack(needs, shape)
    assert sorted(np.concatenate(rows)) == list(range(len(needs)))
    for row in rows:
        assert len(row) <= shape.slots
        assert all(np.sum([needs[i] for i in row], axis=0) + len(row) - 1 <= (120, 40))


def test_prefetching_keeps_the_order_and_passes_errors_on():
    def items():
        yield from range(5)
        raise KeyError("unreadable")

    with Prefetcher(iter(range(9)), 3) as ahead:
        assert list(ahead) == list(range(9))
    with Prefetcher(items(), 3) as ahead, pytest.raises(KeyError, match="unreadable"):
        list(ahead)
