"""Like blocks of a deep model, held as few blocks with a leading axis.

What a round compiles then does not grow with the depth. Only a model makes a `Stack`. Other code
goes through `trees.layers`, to which each block's tensor is still a layer of its own, and a user's
code gets the tree that the stack stands for.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from fl_jax.trees.axes import take


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Stands for {0: block, 1: block, ...}.

    Attributes:
      groups: Runs of successive blocks that are frozen alike. Each leaf has an axis of blocks.
      sizes: How many blocks each group has.
    """

    groups: tuple[PyTree, ...]
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def numbered(self) -> Iterator[tuple[range, PyTree]]:
        """Each group, after the numbers of its blocks."""
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return zip(itertools.starmap(range, bounds), self.groups, strict=True)


def is_stack(node: object) -> bool:
    return isinstance(node, Stack)


def unstack(tree: PyTree) -> PyTree:
    """The tree that the stacks stand for, with a leaf for each layer."""

    def spread(node: PyTree) -> PyTree:
        if not is_stack(node):
            return node
        return {
            number: take(group, number - numbers.start)
            for numbers, group in node.numbered()
            for number in numbers
        }

    return jax.tree.map(spread, tree, is_leaf=is_stack)


def stack_like(like: PyTree, tree: PyTree) -> PyTree:
    """Undoes `unstack`: `tree` with a stack wherever `like` has one."""

    def stack(*layers: Array) -> Array:
        return (jnp if isinstance(layers[0], jax.Array) else np).stack(layers)

    def gather(model: PyTree, node: PyTree) -> PyTree:
        if not is_stack(model):
            return node
        groups = (jax.tree.map(stack, *map(node.get, numbers)) for numbers, _ in model.numbered())
        return Stack(tuple(groups), model.sizes)

    return jax.tree.map(gather, like, tree, is_leaf=is_stack)
