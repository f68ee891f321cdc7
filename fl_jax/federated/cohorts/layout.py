"""Lays ragged clients out in waves of a few fixed shapes."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from fl_jax.federated.cohorts.cohort import Cohort

# A client with more steps than this is spread over several waves, so it sets nobody's padding.
MOST_STEPS_IN_WAVE = 16


class ClientPlan(NamedTuple):
    """One client's round: the indices of the examples in each of its steps."""

    client_id: int
    batches: Sequence[Sequence[int]]
    weight: float
    examples: float


@dataclasses.dataclass(frozen=True)
class Layout:
    """A wave before its data is read: which client's batches go where in [width, steps]."""

    plans: Sequence[ClientPlan]
    width: int
    steps: int
    continues: bool = False

    def placed(self) -> Iterator[tuple[int, ClientPlan]]:
        """The clients that have steps here, spread evenly to load any number of devices alike."""
        for rank, plan in enumerate(self.plans):
            if plan.batches:
                yield self._position(rank), plan

    def cohort(self, batches: PyTree) -> Cohort:
        mask = np.zeros((self.width, self.steps), bool)
        ids, (weights, examples) = np.zeros(self.width, np.uint32), np.zeros((2, self.width), "f")
        for rank, plan in enumerate(self.plans):
            position = self._position(rank)
            mask[position, : len(plan.batches)] = True
            ids[position], _, weights[position], examples[position] = plan
        return Cohort(
            batches,
            mask,
            client_ids=ids,
            weights=weights,
            examples=examples,
            continues=self.continues,
        )

    def _position(self, rank: int) -> int:
        return rank * self.width // len(self.plans)


def lay_out(
    plans: Sequence[ClientPlan], *, width: int, steps: int, devices: int
) -> Iterator[Layout]:
    """Waves of `width` clients and `steps` steps that hold every batch of every plan.

    Longer clients keep their weights on a device from wave to wave, so they go one to a device.
    """
    plans = sorted(plans, key=lambda plan: len(plan.batches))
    short = [plan for plan in plans if 0 < len(plan.batches) <= steps]
    long = [plan for plan in plans if len(plan.batches) > steps]
    for first in range(0, len(short), width):
        group = short[first : first + width]
        # Dealt like cards, so that no device gets all the longest.
        yield Layout(
            [plan for hand in range(devices) for plan in group[hand::devices]], width, steps
        )
    for first in range(0, len(long), devices):
        group = long[first : first + devices]
        longest = len(group[-1].batches)
        for start in range(0, longest, steps):
            part = [plan._replace(batches=plan.batches[start : start + steps]) for plan in group]
            yield Layout(part, devices, steps, continues=start + steps < longest)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
