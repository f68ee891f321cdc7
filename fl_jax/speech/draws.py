"""Cheap random numbers for dropout and augmentation. Privacy noise never comes from here.

JAX's generator costs as much as the rest of a small model's step. These draws are an integer hash
of their own coordinates, which fuses into the operation that uses them. Since the coordinates are
(utterance, position within it, channel), neither padding nor packing changes a draw.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, UInt32

from fl_jax.speech.batch import Timeline

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def derive(seed: UInt32[Array, "..."], index: ArrayLike) -> UInt32[Array, "..."]:
    """The `index`th child of each seed: a Weyl sequence through MurmurHash3's finaliser."""
    seed, index = jnp.broadcast_arrays(seed, jnp.asarray(index).astype("uint32"))
    x = seed + (index + 1) * _GOLDEN_RATIO
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def uniform(seed: UInt32[Array, "..."], count: int) -> Float[Array, "... count"]:
    """`count` draws from [0, 1) for each seed."""
    return (derive(seed[..., None], jnp.arange(count)) >> 8).astype("float32") / 2**24


def survives(seed: UInt32[Array, "..."], rate: float) -> Bool[Array, "..."]:
    """False with probability `rate`."""
    return seed >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def dropout(x: Array, rate: float, seeds: Array | None, channels: Array | None = None) -> Array:
    """Inverted dropout, with a seed for each vector along the last axis; off without seeds."""
    if seeds is None or not rate:
        return x
    channels = jnp.arange(x.shape[-1]) if channels is None else channels
    # The high bits of a product of two random odd numbers are random too, for one multiplication.
    draws = jnp.multiply(
        *jnp.broadcast_arrays(seeds[..., None] | 1, derive(jnp.uint32(0), channels) | 1)
    )
    return jnp.where(survives(draws, rate), x * (1 / (1 - rate)), 0)


class Seeds(NamedTuple):
    """The seeds of one training step."""

    layer_drop: UInt32[Array, ""]
    augment: UInt32[Array, "rows slots"]
    shift: UInt32[Array, "rows slots"]
    dropout: UInt32[Array, "rows positions"]

    @classmethod
    def of(cls, key: PRNGKeyArray, timeline: Timeline) -> Self:
        seed = jax.random.bits(key, dtype="uint32")
        augment, shift, dropout = (
            derive(derive(seed, purpose), timeline.numbers) for purpose in (1, 2, 3)
        )
        return cls(
            derive(seed, 0), augment, shift, derive(timeline.spread(dropout), timeline.offset)
        )
