"""The layers of a pytree.

A layer is a leaf. The one exception is internal: a run may hold a deep model's like blocks as a
`Stack`, so that what it compiles does not grow with the depth. Vectors with an entry for each layer
are in the order of `layer_names`.
"""

import dataclasses
import fnmatch
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from fl_jax.errors import UsageError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Stands for {0: block, 1: block, ...}. Each leaf has a leading axis of separate layers."""

    blocks: PyTree


def map_layers(function: Callable[..., Array], *trees: PyTree) -> PyTree:
    """`jax.tree.map`, by layer."""

    def visit(*nodes: PyTree) -> PyTree:
        return jax.tree.map(jax.vmap(function), *nodes) if _is_stack(nodes[0]) else function(*nodes)

    return jax.tree.map(visit, *trees, is_leaf=_is_stack)


def per_layer(function: Callable[[Array], Array], tree: PyTree) -> Float[Array, " layers"]:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(map_layers(function, tree))])


def layer_names(tree: PyTree) -> list[str]:
    """Such as "blocks.0.qkv.kernel"."""
    return [name for names, _ in _layers_of_leaves(tree) for name in names]


def layer_sizes(tree: PyTree) -> np.ndarray:
    return np.array([size for names, size in _layers_of_leaves(tree) for _ in names])


def scale_layers(factors: Float[Array, " layers"], tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([len(names) for names, _ in _layers_of_leaves(tree)]).tolist()
    scaled = (
        leaf * factors[start:end].reshape((end - start, *[1] * leaf.ndim)[: leaf.ndim])
        for leaf, start, end in zip(leaves, [0, *ends], ends, strict=False)
    )
    return jax.tree.unflatten(structure, scaled)


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """The names that fit a shell pattern. One that fits none is a mistake."""
    if pattern in names:
        return [pattern]
    if not (found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
        examples = ", ".join(names[:: -(-len(names) // 5)])
        raise UsageError(f"{pattern!r} matches no trained tensor. They have names like {examples}.")
    return found


def unwrap(tree: PyTree) -> PyTree:
    """The same arrays, without the marks that say which are stacked."""
    return jax.tree.map(lambda x: x.blocks if _is_stack(x) else x, tree, is_leaf=_is_stack)


def unstack(tree: PyTree) -> PyTree:
    """The tree that the stacks stand for, with a leaf for each layer, on the host."""

    def spread(node: PyTree) -> PyTree:
        if not _is_stack(node):
            return node
        leaves, structure = jax.tree.flatten(node.blocks)
        blocks = (jax.tree.unflatten(structure, layers) for layers in zip(*leaves, strict=True))
        return dict(enumerate(blocks))

    return jax.tree.map(spread, jax.device_get(tree), is_leaf=_is_stack)


def stack_like(like: PyTree, tree: PyTree) -> PyTree:
    """Undoes `unstack`: `tree` with a stack wherever `like` has one."""

    def stack(*layers: Array) -> Array:
        return (jnp if isinstance(layers[0], jax.Array) else np).stack(layers)

    def gather(model: PyTree, node: PyTree) -> PyTree:
        if not _is_stack(model):
            return node
        return Stack(jax.tree.map(stack, *map(node.get, sorted(node))))

    return jax.tree.map(gather, like, tree, is_leaf=_is_stack)


def _layers_of_leaves(tree: PyTree) -> Iterator[tuple[list[str], int]]:
    """For each leaf, the names of its layers and the size of one."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_stack):
        if not _is_stack(node):
            yield [dotted(path)], math.prod(jnp.shape(node))
            continue
        for inner, leaf in jax.tree.leaves_with_path(node.blocks):
            names = [f"{dotted(path)}.{block}.{dotted(inner)}" for block in range(leaf.shape[0])]
            yield names, math.prod(leaf.shape[1:])


def _is_stack(node: object) -> bool:
    return isinstance(node, Stack)
