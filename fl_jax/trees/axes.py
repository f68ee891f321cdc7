"""Trees whose leaves share a leading axis, of clients or of devices."""

from collections.abc import Callable, Hashable

import jax
from jaxtyping import ArrayLike, PyTree


def take(tree: PyTree, index: ArrayLike | slice | tuple[int, ...] = 0) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def with_leading_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], tree)


def sum_leading_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), tree)


def side_by_side(
    function: Callable[..., PyTree], *trees: PyTree, axis_name: Hashable = None
) -> PyTree:
    """`vmap`, unless the axis has length 1: vmapped, a `lax.cond` would compute both branches."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function, axis_name=axis_name)(*trees)
    return with_leading_axis(function(*take(trees)))
