"""A batch of utterances, in rows that each hold one utterance or several end to end.

The model's front end turns every `STRIDE` frames into one position. In a row, each utterance
starts on a new position, and one silent position separates it from the next, which is as far as
the front end's kernel reaches.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from fl_jax.speech.features import MELS

STRIDE = 3
BLANK = 0
SEPARATOR = -1


def position_count(frames: Any) -> Any:
    return (frames + STRIDE - 1) // STRIDE


class Shape(NamedTuple):
    """The sizes of a batch: its rows, and the positions, utterances and labels of one row."""

    rows: int
    positions: int
    slots: int
    labels: int


class Batch(NamedTuple):
    """Arrays of one `Shape`, behind any leading axes.

    Attributes:
      features: [rows, positions × STRIDE, MELS].
      frames: [rows, slots]: the length of each utterance in a row, then zeros.
      numbers: [rows, slots]: each utterance's number in the batch. Its randomness follows that,
        wherever packing puts it.
      labels: [rows, labels]: the row's targets with SEPARATOR between them, then BLANK.
    """

    features: Any
    frames: Any
    numbers: Any
    labels: Any

    @classmethod
    def empty(cls, leading: tuple[int, ...], shape: Shape) -> Self:
        rows = (*leading, shape.rows)
        return cls(
            np.zeros((*rows, shape.positions * STRIDE, MELS), np.float16),
            np.zeros((*rows, shape.slots), np.int32),
            np.zeros((*rows, shape.slots), np.int32),
            np.zeros((*rows, shape.labels), np.int32),
        )

    def fill(
        self, row: tuple[int, ...], utterances: Sequence[tuple[np.ndarray, np.ndarray, int]]
    ) -> None:
        """Writes each (features, targets, number) into one row of an empty batch."""
        frame = label = 0
        for slot, (features, targets, number) in enumerate(utterances):
            if slot:
                self.labels[row][label - 1] = SEPARATOR
            self.features[row][frame : frame + len(features)] = features
            self.frames[row][slot], self.numbers[row][slot] = len(features), number
            self.labels[row][label : label + len(targets)] = targets
            frame += (position_count(len(features)) + 1) * STRIDE
            label += len(targets) + 1


class Timeline(NamedTuple):
    """Which utterance each position of a batch belongs to."""

    frames: Int[Array, "rows slots"]
    numbers: Int[Array, "rows slots"]
    starts: Int[Array, "rows slots"]
    slot: Int[Array, "rows positions"]
    offset: Int[Array, "rows positions"]
    real: Bool[Array, "rows positions"]

    @classmethod
    def of(cls, batch: Batch) -> Self:
        frames, numbers = jnp.asarray(batch.frames), jnp.asarray(batch.numbers)
        lengths = position_count(frames)
        starts = jnp.cumsum(lengths + 1, axis=1) - (lengths + 1)
        position = jnp.arange(batch.features.shape[1] // STRIDE)[None]
        slot = (position[..., None] >= starts[:, None]).sum(axis=-1) - 1
        offset = position - _by_slot(starts, slot)
        return cls(frames, numbers, starts, slot, offset, offset < _by_slot(lengths, slot))

    def spread(self, values: Array) -> Array:
        """From [rows, slots, ...] to [rows, positions, ...]."""
        return _by_slot(values, self.slot)

    def real_frames(self) -> Bool[Array, "rows positions STRIDE"]:
        frame = self.offset[..., None] * STRIDE + jnp.arange(STRIDE)[None, None]
        return frame < self.spread(self.frames)[..., None]


def _by_slot(values: Array, slot: Int[Array, "rows positions"]) -> Array:
    if values.shape[1] == 1:
        return jnp.broadcast_to(values, slot.shape + values.shape[2:])
    return values[jnp.arange(len(slot))[:, None], slot]
