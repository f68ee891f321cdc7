"""Which shapes are compiled together, and how much of them a wave holds."""

import statistics
from collections.abc import Sequence

from fl_jax.federated.ragged import StepFormat
from fl_jax.federated.timetable import Job, Menu
from fl_jax.trees.layers import byte_count

# A wave's end can leave a device idle for a step, so it has room for many of the largest.
_LEAST_STEPS = 16
_LEAST_BYTES = 8 * 2**20
# So that a cohort that is somewhat larger than usual still takes one wave.
_MARGIN = 1.25


def menu_for(sample: Sequence[Job], form: StepFormat, width: int, clients: float) -> Menu:
    """For a device that expects that many `clients` in a round, like those of `sample`.

    A step is computed in its own shape whatever the menu, so a menu may follow the data.
    """
    shapes = sorted({shape for job in sample for shape in job.shapes})
    largest = max(shapes, key=form.cost)
    times = [sum(map(form.cost, job.shapes)) for job in sample]
    steps = max(_LEAST_STEPS, _LEAST_BYTES // (width * byte_count(form.arrays(largest))))
    usual = _MARGIN * (max(times) + statistics.mean(times) * max(clients / width - 1, 0))
    room = max(min(usual, steps * form.cost(largest)), form.cost(largest))
    return Menu(tuple(shapes), width, room)
