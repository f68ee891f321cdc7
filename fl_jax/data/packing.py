"""Packs batches into rows, and chooses the few batch shapes that a run compiles.

A shape changes no result: it only decides how much of the computation is padding.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fl_jax.speech.batch import Shape

_LENGTH_RATIO = 1.05
# Another shape costs a compilation, so it has to save this share of the work: the second, and
# smaller, while more than _MUCH_PADDING is padding.
_LEAST_SAVING, _LEAST_SAVING_IF_WASTEFUL, _MUCH_PADDING = 0.02, 0.002, 0.2


class UtteranceSize(NamedTuple):
    """The room that one utterance takes."""

    positions: int
    labels: int


# The size of each utterance in each of a client's steps.
ClientSizes = Sequence[Sequence[UtteranceSize]]


def pack(sizes: Sequence[UtteranceSize], shape: Shape) -> list[list[int]] | None:
    """Rows of indices into `sizes`, first fit from the longest; None if one fits no row.

    There may be more rows than `shape.rows`.
    """
    rows: list[list[int]] = []
    room: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        positions, labels = sizes[index]
        if positions > shape.positions or labels > shape.labels:
            return None
        for row, left in zip(rows, room, strict=True):
            if len(row) < shape.slots and positions <= left[0] and labels <= left[1]:
                break
        else:
            rows.append(row := [])
            room.append(left := [shape.positions, shape.labels])
        row.append(index)
        left[0] -= positions + 1
        left[1] -= labels + 1
    return rows


def rows_needed(client: ClientSizes, shape: Shape) -> float:
    """The rows of this shape's kind that the client's largest step takes, or infinity."""
    packings = (pack(sizes, shape) for sizes in client)
    return max(np.inf if rows is None else len(rows) for rows in packings)


class ShapeSet:
    """A few shapes that suit a sample of clients, from which every client gets its cheapest.

    Args:
      sample: Typical clients.
      positions, labels: The sizes of every utterance that a client could bring.
      most: A limit on the number of shapes.
      most_slots: A limit on the utterances in a row; 1 turns packing off.
      attention_length: The length of a row at which attention costs as much as all the rest.
    """

    def __init__(
        self,
        sample: Sequence[ClientSizes],
        positions: np.ndarray,
        labels: np.ndarray,
        *,
        most: int,
        most_slots: int,
        attention_length: float,
    ) -> None:
        self._attention_length = attention_length
        kinds = _row_kinds(sample, positions, labels, most_slots)
        rows = np.array([[rows_needed(client, kind) for client in sample] for kind in kinds])
        fits = {
            kind._replace(rows=int(count)): needed <= count
            for kind, needed in zip(kinds, rows, strict=True)
            for count in np.unique(needed[np.isfinite(needed)])
        }
        costs = {shape: np.where(fit, self._cost(shape), np.inf) for shape, fit in fits.items()}
        universal = (s for s in fits if s.positions >= positions.max() and fits[s].all())
        self._largest = min(universal, key=self._cost)
        self.shapes = [self._largest]
        spent = costs[self._largest]
        while len(self.shapes) < most:
            best = min(costs, key=lambda shape: np.minimum(spent, costs[shape]).sum())
            lower = np.minimum(spent, costs[best])
            wasteful = self._padding(sample) > _MUCH_PADDING
            least = _LEAST_SAVING_IF_WASTEFUL if wasteful else _LEAST_SAVING
            if lower.sum() > (1 - least) * spent.sum():
                break
            self.shapes.append(best)
            self.shapes.sort(key=self._cost)
            spent = lower

    def fit(self, client: ClientSizes) -> Shape:
        """The cheapest shape for a client. One that outgrows them all gets more rows."""
        larger = (self._largest._replace(rows=self._largest.rows << n) for n in range(1, 16))
        shapes = itertools.chain(self.shapes, larger)
        return next(shape for shape in shapes if rows_needed(client, shape) <= shape.rows)

    def _padding(self, sample: Sequence[ClientSizes]) -> float:
        real = sum(size.positions for client in sample for step in client for size in step)
        return 1 - real / sum(len(client) * math.prod(self.fit(client)[:2]) for client in sample)

    def _cost(self, shape: Shape) -> float:
        return shape.rows * shape.positions * (1 + shape.positions / self._attention_length)


def _row_kinds(
    sample: Sequence[ClientSizes], positions: np.ndarray, labels: np.ndarray, most_slots: int
) -> list[Shape]:
    """Rows from the shortest utterance's length to the longest's, each with what it can hold."""
    longest, shortest = int(positions.max()), int(positions.min())
    count = 1 + int(np.log(longest / shortest) / np.log(_LENGTH_RATIO))
    lengths = np.unique(np.ceil(longest / _LENGTH_RATIO ** np.arange(-1, count)).astype(int))
    widest_batch = max(len(sizes) for client in sample for sizes in client)
    label_rate = 1.25 * labels.sum() / positions.sum()
    kinds = []
    for length in lengths.tolist():
        slots = min(
            widest_batch, (length + 1) // (int(np.quantile(positions, 0.1)) + 1), most_slots
        )
        room = int(labels[positions <= length].max())
        if slots > 1:
            room = max(room, int(label_rate * length))
        kinds.append(Shape(1, length, max(slots, 1), min(room, length)))
    return kinds
