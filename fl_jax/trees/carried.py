"""What a user's method carries from one round to the next keeps the types that it began with."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from fl_jax.errors import UsageError


def in_types_of(before: PyTree, after: PyTree, what: str) -> PyTree:
    """Refuses to store a float as an integer, which would silently drop its fraction."""
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=False):
        if _is_float(new) and not _is_float(old):
            raise UsageError(
                f"{what} began as {jnp.result_type(old)}, and has become a float. "
                "Begin it as a float: write 0.0, and not 0."
            )
    return optax.tree.cast_like(after, before)


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)
