"""Arrays along an axis of clients or of devices."""

import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, PyTree

# To exchange a smaller array takes longer than to repeat the work on it.
_LEAST_SIZE = 2**16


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


def divided(x: Array, mesh: Mesh | AbstractMesh) -> Array:
    """Inside a `jit`: the same values, sliced along the first axis that the devices divide."""
    return jax.lax.with_sharding_constraint(x, division_of(jnp.shape(x), mesh))


def division_of(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> NamedSharding:
    axes = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    is_worth_it = axes and math.prod(shape) >= _LEAST_SIZE
    spec = PartitionSpec(*[None] * axes[0], mesh.axis_names) if is_worth_it else PartitionSpec()
    return NamedSharding(mesh, spec)
