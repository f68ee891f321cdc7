"""Holds each client's term of the sum within the bound, whatever a mechanism made of it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from fl_jax.trees.layers import scale_layers
from fl_jax.trees.norms import SMALLEST_PLAIN_NORM, layer_norms, norm, widen

# An update that lost less than this share of its norm was only rounded.
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True)
class Rescaling:
    """Stands for an update with each layer multiplied by a factor.

    The norm of that follows from the factors, which saves two passes over the update.

    Attributes:
      factors: From the norms of the update's layers to their factors.
    """

    factors: Callable[[Float[Array, " layers"]], Float[Array, " layers"]]


class Enforced(NamedTuple):
    """An update of norm at most the bound, up to float32 rounding.

    Attributes:
      usable: False, and the update zero, if it held NaN or infinity before or after encoding.
      length: The norm before encoding.
      was_beyond, was_shrunk: Whether it exceeded the bound before encoding, and after.
    """

    update: PyTree
    usable: Bool[Array, ""]
    length: Float[Array, ""]
    was_beyond: Bool[Array, ""]
    was_shrunk: Bool[Array, ""]


def enforce(update: PyTree, encoded: PyTree | Rescaling, bound: float | Array | None) -> Enforced:
    """`encoded`, which a mechanism made of `update`, scaled down if it is longer than `bound`."""
    update, norms = widen(update), layer_norms(update)
    length, kept = norm(norms), jnp.float32(1)
    if isinstance(encoded, Rescaling):
        factors = encoded.factors(norms)
        encoded_length = norm(factors * norms)
        if bound is not None:
            kept = shrinkage(encoded_length, bound)
        bounded = scale_layers(kept * factors, update)
    else:
        bounded, encoded_length = widen(encoded), length
        if bound is not None:
            # Plain squares suffice here: what underflows is far inside the bound, in these units,
            # and what overflows is refused.
            unit = 1 if isinstance(bound, float) and bound > SMALLEST_PLAIN_NORM else bound
            encoded_length = optax.tree.norm(optax.tree.scale(1 / unit, bounded))
            kept = shrinkage(encoded_length, bound / unit)
            bounded = optax.tree.scale(kept, bounded)
    usable = jnp.isfinite(length) & jnp.isfinite(encoded_length)
    bounded = jax.tree.map(lambda x: jnp.where(usable, x, 0), bounded)
    was_beyond = length > (jnp.inf if bound is None else bound)
    return Enforced(bounded, usable, length, was_beyond, kept < 1 - _ROUNDING)


def shrinkage(length: Array, bound: ArrayLike) -> Array:
    """min(1, bound / length), also for a length of zero."""
    return jnp.where(length > bound, bound / jnp.where(length > 0, length, 1), 1)
