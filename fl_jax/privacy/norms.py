"""Euclidean norms that neither underflow nor overflow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from fl_jax.privacy.layers import map_layers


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
    return map_layers(norm, tree)


def global_norm(tree: PyTree) -> Float[Array, ""]:
    return norm(jnp.concatenate([x.ravel() for x in jax.tree.leaves(layer_norms(tree))]))
