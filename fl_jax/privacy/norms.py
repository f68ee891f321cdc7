"""Euclidean norms that neither underflow nor overflow, and scaling by them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree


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


def layer_norms(tree: PyTree) -> Float[Array, " layers"]:
    return jnp.stack([norm(leaf) for leaf in jax.tree.leaves(tree)])


def global_norm(tree: PyTree) -> Float[Array, ""]:
    return norm(layer_norms(tree))


def scale_layers(tree: PyTree, factors: Float[Array, " layers"]) -> PyTree:
    leaves, structure = jax.tree.flatten(widen(tree))
    return structure.unflatten(x * factor for x, factor in zip(leaves, factors, strict=True))
