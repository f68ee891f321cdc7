"""The layers of a pytree.

A layer is a leaf. The one exception is internal: a run may hold a deep model's like blocks as a
`Stack`, so that what it compiles does not grow with the depth.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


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


def layer_count(tree: PyTree) -> int:
    return sum(
        sum(map(len, jax.tree.leaves(node))) if _is_stack(node) else 1
        for node in jax.tree.leaves(tree, is_leaf=_is_stack)
    )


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


def _is_stack(node: object) -> bool:
    return isinstance(node, Stack)
