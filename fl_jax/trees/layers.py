"""The layers of a pytree.

A layer is a leaf or, in a stack of blocks, one block's part of it. Vectors with an entry for each
layer are in the order of `layer_names`.
"""

import fnmatch
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from fl_jax.errors import UsageError
from fl_jax.trees.stacks import is_stack


def map_layers(function: Callable[..., Array], *trees: PyTree) -> PyTree:
    """`jax.tree.map`, by layer."""

    def visit(*nodes: PyTree) -> PyTree:
        return jax.tree.map(jax.vmap(function), *nodes) if is_stack(nodes[0]) else function(*nodes)

    return jax.tree.map(visit, *trees, is_leaf=is_stack)


def per_layer(function: Callable[[Array], Array], tree: PyTree) -> Float[Array, " layers"]:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(map_layers(function, tree))])


def layer_names(tree: PyTree) -> list[str]:
    """Such as "blocks.0.qkv.kernel"."""
    return [name for names, _ in layers_of_leaves(tree) for name in names]


def layer_sizes(tree: PyTree) -> np.ndarray:
    return np.array([size for names, size in layers_of_leaves(tree) for _ in names])


def scale_layers(factors: Float[Array, " layers"], tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([len(names) for names, _ in layers_of_leaves(tree)]).tolist()
    scaled = (
        leaf * factors[start:end].reshape((end - start, *[1] * leaf.ndim)[: leaf.ndim])
        for leaf, start, end in zip(leaves, [0, *ends], ends, strict=False)
    )
    return jax.tree.unflatten(structure, scaled)


def value_count(tree: PyTree) -> int:
    return sum(array.size for array in jax.tree.leaves(tree))


def byte_count(tree: PyTree) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def cut_like(like: PyTree, flat: Any) -> PyTree:
    """The start of a vector, in the shapes and the order of the leaves of `like`."""
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([leaf.size for leaf in leaves], dtype=int).tolist()
    parts = (flat[end - x.size : end].reshape(x.shape) for x, end in zip(leaves, ends, strict=True))
    return jax.tree.unflatten(structure, parts)


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """{"blocks.0.qkv.kernel": leaf, ...}, in the order of the tree's leaves."""
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_named_leaves(like: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """Undoes `named_leaves`."""
    return jax.tree.map_with_path(lambda path, _: leaves[dotted(path)], like)


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """The names that fit a shell pattern. One that fits none is a mistake."""
    if pattern in names:
        return [pattern]
    if not (found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
        examples = ", ".join(names[:: len(names) // 5 + 1])
        raise UsageError(f"{pattern!r} matches no trained tensor. They have names like {examples}.")
    return found


def layers_of_leaves(tree: PyTree) -> Iterator[tuple[list[str], int]]:
    """For each leaf, the names of its layers and the size of one."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_stack):
        if not is_stack(node):
            yield [dotted(path)], math.prod(jnp.shape(node))
            continue
        for blocks, group in node.numbered():
            for inner, leaf in jax.tree.leaves_with_path(group):
                names = [f"{dotted(path)}.{block}.{dotted(inner)}" for block in blocks]
                yield names, math.prod(leaf.shape[1:])
