"""A batch of utterances, in rows that each hold one utterance or several end to end.

A model turns every `stride` frames into one position. In a row, each utterance
starts on a new position, and one silent position separates it from the next, which is as far as
the first convolution of a model that packs may reach.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array, Bool, Int

from fl_jax.speech.features.front_end import FrontEnd, position_count

SEPARATOR = -1
NO_LABEL = -2


class Shape(NamedTuple):
    """The sizes of a batch: its rows, and the positions, utterances and labels of one row."""

    rows: int
    positions: int
    slots: int
    labels: int


class Batch(NamedTuple):
    """Arrays of one `Shape`, behind any leading axes.

    Attributes:
      features: [rows, positions × stride + overhang, channels].
      frames: [rows, slots]: the length of each utterance in a row, then zeros.
      numbers: [rows, slots]: each utterance's number in the batch. Its randomness follows that,
        wherever packing puts it.
      labels: [rows, labels]: the row's targets with SEPARATOR between them, then NO_LABEL.
    """

    features: Any
    frames: Any
    numbers: Any
    labels: Any

    @classmethod
    def outline(cls, shape: Shape, front_end: FrontEnd) -> Self:
        """The shapes and types of the arrays."""
        frames = shape.positions * front_end.stride + front_end.overhang
        return cls(
            features=ShapeDtypeStruct((shape.rows, frames, front_end.channels), front_end.dtype),
            frames=ShapeDtypeStruct((shape.rows, shape.slots), np.int32),
            numbers=ShapeDtypeStruct((shape.rows, shape.slots), np.int32),
            labels=ShapeDtypeStruct((shape.rows, shape.labels), np.int32),
        )

    @classmethod
    def of_rows(
        cls, features: Sequence[np.ndarray], targets: Sequence, shape: Shape, front_end: FrontEnd
    ) -> Self:
        """A row for each utterance. Those past the end of `targets` have no labels."""
        batch = cls(*(np.zeros(x.shape, x.dtype) for x in cls.outline(shape, front_end)))
        batch.labels[...] = NO_LABEL
        for row, own in enumerate(features):
            batch.features[row, : len(own)] = own
            batch.frames[row, 0], batch.numbers[row, 0] = len(own) - front_end.overhang, row
        for row, own in enumerate(targets):
            batch.labels[row, : len(own)] = own
        return batch


class Timeline(NamedTuple):
    """Which utterance each position of a batch belongs to."""

    frames: Int[Array, "rows slots"]
    numbers: Int[Array, "rows slots"]
    starts: Int[Array, "rows slots"]
    slot: Int[Array, "rows positions"]
    offset: Int[Array, "rows positions"]
    real: Bool[Array, "rows positions"]
    stride: int

    @classmethod
    def of(cls, batch: Batch, stride: int) -> Self:
        frames, numbers = jnp.asarray(batch.frames), jnp.asarray(batch.numbers)
        lengths = position_count(frames, stride)
        starts = jnp.cumsum(lengths + 1, axis=1) - (lengths + 1)
        position = jnp.arange(batch.features.shape[1] // stride)[None]
        slot = (position[..., None] >= starts[:, None]).sum(axis=-1) - 1
        offset = position - _by_slot(starts, slot)
        real = offset < _by_slot(lengths, slot)
        return cls(frames, numbers, starts, slot, offset, real, stride)

    def spread(self, values: Array) -> Array:
        """From [rows, slots, ...] to [rows, positions, ...]."""
        return _by_slot(values, self.slot)

    def real_frames(self) -> Bool[Array, "rows positions stride"]:
        frame = self.offset[..., None] * self.stride + jnp.arange(self.stride)[None, None]
        return frame < self.spread(self.frames)[..., None]


def _by_slot(values: Array, slot: Int[Array, "rows positions"]) -> Array:
    if values.shape[1] == 1:
        return jnp.broadcast_to(values, slot.shape + values.shape[2:])
    return values[jnp.arange(len(slot))[:, None], slot]
