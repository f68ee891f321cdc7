"""Sends each example to a device once, however many of a wave's steps repeat it.

The device then copies the examples to their places in the wave's buffer, and pads between them.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

# A pool is padded to one of this many sizes, since each size is compiled.
_SIZES = 8


class Pool:
    """Stands for one device's buffer, as [frames, channels], while its batches are written."""

    def __init__(self, frames: int, channels: int, dtype: np.dtype) -> None:
        self._frames, self._channels, self._dtype = frames, channels, dtype
        self._examples: list[np.ndarray] = []
        self._start_of: dict[int, int] = {}
        self._used = 0
        self._copies: list[tuple[int, int, int]] = []

    def place(self, example: np.ndarray, frame: int) -> None:
        """It is known by its identity, and must not change before the pool is sent."""
        if id(example) not in self._start_of:
            self._start_of[id(example)] = self._used
            self._examples.append(example)
            self._used += len(example)
        self._copies.append((frame, self._start_of[id(example)], len(example)))

    def view(self, offset: int, sizes: tuple[int, ...]) -> "PoolView":
        return PoolView(self, offset // self._channels, sizes[1])

    def buffer_on(self, device: Any) -> Shaped[Array, "1 values"]:
        rung = math.ceil(self._frames / _SIZES)
        pool = np.zeros((rung * math.ceil(max(self._used, 1) / rung), self._channels), self._dtype)
        if self._examples:
            np.concatenate(self._examples, out=pool[: self._used])
        # Padded with copies of nothing, which lie past the end.
        copies = np.full((4 ** math.ceil(math.log(len(self._copies) + 1, 4)), 3), self._frames)
        copies[: len(self._copies)] = np.reshape(sorted(self._copies), (-1, 3))
        return _laid_out(*jax.device_put((pool, copies.astype("int32")), device), self._frames)


@dataclasses.dataclass(frozen=True)
class PoolView:
    """Takes `view[row, first:stop] = example`, as one batch's [rows, frames, channels] would."""

    pool: Pool
    first_frame: int
    frames_in_row: int

    def __setitem__(self, index: tuple[int, slice], example: np.ndarray) -> None:
        row, frames = index
        assert frames.start + len(example) <= self.frames_in_row, "it would reach another's batch"
        self.pool.place(example, self.first_frame + row * self.frames_in_row + frames.start)


@functools.partial(jax.jit, static_argnums=2)
def _laid_out(pool: Array, copies: Int[Array, "copies 3"], frames: int) -> Array:
    """Each copy is (its first frame in the buffer, that in the pool, its length), in order."""
    frame = jnp.arange(frames)
    latest = jnp.searchsorted(copies[:, 0], frame, side="right", method="scan_unrolled") - 1
    target, source, length = (column[latest] for column in copies.T)
    within = frame - target
    is_copied = (within >= 0) & (within < length)
    found = jnp.take(pool, source + within, axis=0, mode="clip")
    return jnp.where(is_copied[:, None], found, jnp.zeros((), pool.dtype)).reshape(1, -1)
