"""Tensors that a round leaves as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from fl_jax.errors import UsageError
from fl_jax.trees.layers import dotted, layer_names, layers_of_leaves, matching
from fl_jax.trees.stacks import stack_like, unstack


def trained_part(params: PyTree, freeze: Sequence[str]) -> PyTree:
    """`params` with None for each leaf whose dotted name fits one of the patterns."""
    if not freeze:
        return params
    names = layer_names(params)
    frozen = {name for pattern in freeze for name in matching(pattern, names)}
    if frozen.issuperset(names):
        raise UsageError("freeze matches every tensor, which leaves nothing to train.")
    leaves, structure = jax.tree.flatten(params)
    # A model stacks only blocks that are frozen alike, so a leaf's first layer stands for all.
    is_frozen = (own[0] in frozen for own, _ in layers_of_leaves(params))
    pairs = zip(leaves, is_frozen, strict=True)
    return jax.tree.unflatten(structure, [None if drop else leaf for leaf, drop in pairs])


def with_frozen(trained: PyTree, params: PyTree) -> PyTree:
    """Undoes `trained_part`, with the frozen leaves of `params`."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def part_like(like: PyTree, tree: PyTree) -> PyTree:
    """`tree` with None wherever `like` has None."""
    return jax.tree.map(lambda x, kept: None if kept is None else x, tree, like)


def without(tree: PyTree, part: PyTree) -> PyTree:
    """`tree` with None wherever `part` has a leaf."""
    return jax.tree.map(lambda x, taken: x if taken is None else None, tree, part)


def with_layers(tree: PyTree, layers: Mapping[str, Any]) -> PyTree:
    """`tree` with those layers replaced, by their names."""
    plain = jax.tree.map_with_path(lambda path, x: layers.get(dotted(path), x), unstack(tree))
    return stack_like(tree, plain)
