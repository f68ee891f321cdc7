"""Like blocks of a deep model, held as one block with a leading axis.

What a round compiles then does not grow with the depth. Only a model makes a `Stack`. Other code
goes through `trees.layers`, to which each block's tensor is still a layer of its own.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Stands for {0: block, 1: block, ...}. Each leaf has a leading axis of separate layers."""

    blocks: PyTree


def is_stack(node: object) -> bool:
    return isinstance(node, Stack)


def unwrap(tree: PyTree) -> PyTree:
    """The same arrays, without the marks that say which are stacked."""
    return jax.tree.map(lambda x: x.blocks if is_stack(x) else x, tree, is_leaf=is_stack)


def unstack(tree: PyTree) -> PyTree:
    """The tree that the stacks stand for, with a leaf for each layer, on the host."""

    def spread(node: PyTree) -> PyTree:
        if not is_stack(node):
            return node
        leaves, structure = jax.tree.flatten(node.blocks)
        blocks = (jax.tree.unflatten(structure, layers) for layers in zip(*leaves, strict=True))
        return dict(enumerate(blocks))

    return jax.tree.map(spread, jax.device_get(tree), is_leaf=is_stack)


def stack_like(like: PyTree, tree: PyTree) -> PyTree:
    """Undoes `unstack`: `tree` with a stack wherever `like` has one."""

    def stack(*layers: Array) -> Array:
        return (jnp if isinstance(layers[0], jax.Array) else np).stack(layers)

    def gather(model: PyTree, node: PyTree) -> PyTree:
        if not is_stack(model):
            return node
        return Stack(jax.tree.map(stack, *map(node.get, sorted(node))))

    return jax.tree.map(gather, like, tree, is_leaf=is_stack)
