import numpy as np
import pytest

from fl_jax.data.waves.packing import Shapes, pack
from fl_jax.data.waves.prefetch import Prefetcher
from fl_jax.speech.batch import Shape
from tests.data.waves import picks_of


def first_fit(sizes, shape):
    """Each utterance's row, slot and starts, by a plain loop."""
    rows, seats = [], {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index][0]):
        for number, row in enumerate([*rows, []]):
            starts = np.sum([(0, 0), *row], axis=0) + len(row)
            if len(row) < shape.slots and all(starts + sizes[index] <= shape[1::2]):
                seats[index] = (number, len(row), *starts)
                rows[number : number + 1] = [[*row, sizes[index]]]
                break
    return [seats[index] for index in range(len(sizes))]


@pytest.mark.parametrize("seed", range(20))
def test_steps_are_packed_together_as_each_would_be_alone(seed):
    rng = np.random.default_rng(seed)
    steps = [rng.integers(1, (100, 30), (count, 2)) for count in rng.integers(1, 40, 4)]
    shapes = [Shape(1, *rng.integers((100, 1, 30), (200, 6, 60))) for _ in steps]
    picks = picks_of(steps)
    seats = pack(picks, Shapes(*np.array(shapes)[picks.step].T))
    expected = [seat for both in zip(steps, shapes, strict=True) for seat in first_fit(*both)]
    np.testing.assert_array_equal(np.transpose(seats), expected)


def test_prefetching_keeps_the_order_and_passes_errors_on():
    def items():
        yield from range(5)
        raise KeyError("unreadable")

    with Prefetcher(iter(range(9)), 3) as ahead:
        assert list(ahead) == list(range(9))
    with Prefetcher(items(), 3) as ahead, pytest.raises(KeyError, match="unreadable"):
        list(ahead)
