"""Trees whose leaves share a leading axis, of clients or of devices."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree


def first_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], tree)


def as_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], tree)


def sum_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), tree)


def side_by_side(function: Callable[..., PyTree], *rows: PyTree) -> PyTree:
    """`vmap`, but for a lone row: vmapped, a `lax.cond` would compute both its branches."""
    if len(jax.tree.leaves(rows)[0]) > 1:
        return jax.vmap(function)(*rows)
    return as_row(function(*first_row(rows)))
