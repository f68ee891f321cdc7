"""Euclidean norms that neither underflow nor overflow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from fl_jax.privacy.layers import map_layers

# Even 10¹⁰ squares that underflow float32 change a norm this large by under a part in 10⁸.
SMALLEST_PLAIN_NORM = 1e-9


def widen(tree: PyTree) -> PyTree:
    """Casts every leaf to float32, unless it is wider already."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.promote_types(jnp.result_type(x), "f")), tree)


def norm(x: Array) -> Float[Array, ""]:
    """‖x‖ in at least float32. It is not finite exactly when x, or the norm itself, is not."""
    x = widen(x)
    # Squares of 1e-30 and 1e30 leave float32, so square x over its largest entry. The limits
    # keep that divisor's reciprocal a normal number, which no device flushes to zero.
    scale = jnp.clip(jnp.max(jnp.abs(x), initial=0), 1e-30, 1e30)
    return scale * jnp.sqrt(jnp.sum(jnp.square(x * (1 / scale))))


def layer_norms(tree: PyTree) -> PyTree:
    """`norm` of each layer. Plain sums of squares are far quicker, and nearly always in range."""
    tree = widen(tree)
    plain = map_layers(lambda x: jnp.sqrt(jnp.sum(jnp.square(x))), tree)
    in_range = jnp.all((_flat(plain) > SMALLEST_PLAIN_NORM) & jnp.isfinite(_flat(plain)))
    return jax.lax.cond(in_range, lambda: plain, lambda: map_layers(norm, tree))


def combined(norms: PyTree) -> Float[Array, ""]:
    """The norm of a whole, from those of its layers."""
    return norm(_flat(norms))


def _flat(tree: PyTree) -> Array:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])
