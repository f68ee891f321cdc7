"""Examples that lie on a device once, however many steps repeat them.

The device copies them to their places in a wave's buffer, and pads between them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

# A copy's numbers have 32 bits.
MOST_FRAMES = 2**31 - 1


class Copies(NamedTuple):
    """For each example of a buffer: its first frame there, that in the pool, and its length."""

    target: np.ndarray
    source: np.ndarray
    length: np.ndarray


def laid_out(
    pool: Shaped[Array, "frames channels"], copies: Copies, frames: int, most_copies: int
) -> Shaped[Array, "1 values"]:
    """A buffer of so many frames, on the pool's device. `most_copies` is compiled."""
    table = np.full((3, most_copies), frames, np.int32)  # Copies past the end do nothing.
    table[:, : len(copies.target)] = np.array(copies)[:, np.argsort(copies.target)]
    return _laid_out(pool, table, frames)


@functools.partial(jax.jit, static_argnums=2)
def _laid_out(pool: Array, table: Int[Array, "3 copies"], frames: int) -> Array:
    frame = jnp.arange(frames)
    latest = jnp.searchsorted(table[0], frame, side="right", method="scan_unrolled") - 1
    target, source, length = (row[latest] for row in table)
    within = frame - target
    is_copied = (within >= 0) & (within < length)
    found = jnp.take(pool, source + within, axis=0, mode="clip")
    return jnp.where(is_copied[:, None], found, jnp.zeros((), pool.dtype)).reshape(1, -1)
