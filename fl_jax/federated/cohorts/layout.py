"""Lays ragged clients out in waves of a few fixed shapes."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from fl_jax.federated.cohorts.cohort import Cohort

# A client with more steps than this is spread over several waves, so it sets nobody's padding.
MOST_STEPS_IN_WAVE = 16


class ClientBatches(NamedTuple):
    """One client's round: the indices of the examples in each of its steps."""

    client_id: int
    batches: Sequence[Sequence[int]]
    weight: float
    examples: float


@dataclasses.dataclass(frozen=True)
class Layout:
    """A wave before its data is read: which client's batches go where in [width, steps]."""

    clients: Sequence[ClientBatches]
    width: int
    steps: int
    continues: bool = False

    def placed(self) -> Iterator[tuple[int, ClientBatches]]:
        """The clients that have steps here, spread evenly to load any number of devices alike."""
        for rank, client in enumerate(self.clients):
            if client.batches:
                yield self._position(rank), client

    def cohort(self, batches: PyTree) -> Cohort:
        mask = np.zeros((self.width, self.steps), bool)
        ids, (weights, examples) = np.zeros(self.width, np.uint32), np.zeros((2, self.width), "f")
        for rank, client in enumerate(self.clients):
            position = self._position(rank)
            mask[position, : len(client.batches)] = True
            ids[position], _, weights[position], examples[position] = client
        return Cohort(
            batches,
            mask,
            client_ids=ids,
            weights=weights,
            examples=examples,
            continues=self.continues,
        )

    def _position(self, rank: int) -> int:
        return rank * self.width // len(self.clients)


def lay_out(
    clients: Sequence[ClientBatches], *, width: int, steps: int, devices: int
) -> Iterator[Layout]:
    """Waves of `width` clients and `steps` steps that hold every batch.

    Longer clients keep their weights on a device from wave to wave, so they go one to a device.
    """
    clients = sorted(clients, key=lambda client: len(client.batches))
    short = [client for client in clients if 0 < len(client.batches) <= steps]
    long = [client for client in clients if len(client.batches) > steps]
    for first in range(0, len(short), width):
        group = short[first : first + width]
        # Dealt like cards, so that no device gets all the longest.
        yield Layout(
            [client for hand in range(devices) for client in group[hand::devices]], width, steps
        )
    for first in range(0, len(long), devices):
        group = long[first : first + devices]
        longest = len(group[-1].batches)
        for start in range(0, longest, steps):
            part = [
                client._replace(batches=client.batches[start : start + steps]) for client in group
            ]
            yield Layout(part, devices, steps, continues=start + steps < longest)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
