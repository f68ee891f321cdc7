"""Euclidean norms that neither underflow nor overflow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from fl_jax.trees.layers import per_layer

# Even 10¹⁰ squares that underflow float32 change a norm this large by under a part in 10⁸.
SMALLEST_PLAIN_NORM = 1e-9


def widen(tree: PyTree) -> PyTree:
    """Casts every leaf to float32, unless it is wider already."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.promote_types(jnp.result_type(x), "f")), tree)


def all_finite(tree: PyTree) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool))


def norm(x: Array) -> Float[Array, ""]:
    """‖x‖ in at least float32. It is not finite exactly when x, or the norm itself, is not."""
    x = widen(x)
    # Squares of 1e-30 and 1e30 leave float32, so square x over its largest entry. The limits
    # keep that divisor's reciprocal a normal number, which no device flushes to zero.
    scale = jnp.clip(jnp.max(jnp.abs(x), initial=0), 1e-30, 1e30)
    return scale * jnp.sqrt(jnp.sum(jnp.square(x * (1 / scale))))


def layer_norms(tree: PyTree) -> Float[Array, " layers"]:
    """`norm` of each layer. Plain sums of squares are far quicker, and nearly always in range."""
    tree = widen(tree)
    plain = jnp.sqrt(per_layer(lambda x: jnp.sum(jnp.square(x)), tree))
    in_range = jnp.all((plain > SMALLEST_PLAIN_NORM) & jnp.isfinite(plain))
    return jax.lax.cond(in_range, lambda: plain, lambda: per_layer(norm, tree))
