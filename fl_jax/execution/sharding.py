"""Which part of each array a device holds, where several hold one copy of the model.

Only layouts are set here. The compiler adds the exchanges, so a norm or a sum spans all shards.
"""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from fl_jax.trees.layers import dotted

CLIENTS = "clients"

Shape = tuple[int, ...]
Spec = tuple[tuple[str, ...], ...]  # For each axis of an array, the mesh's axes that divide it.
# By a weight's path: its shape, and the sharding that its user gave it.
Chosen = tuple[tuple[tuple[str, ...], tuple[Shape, Spec]], ...]

# To exchange a shorter vector would cost more than to hold it.
_LEAST_SHARDED_VECTOR = 2**10
# A shorter axis may count blocks or clients.
_LEAST_ROWS = 128


def shardings_of(tree: PyTree, mesh: Mesh | AbstractMesh, chosen: Chosen = ()) -> PyTree:
    """For weights, and for all that mirrors them, such as an optimizer's state or a sum."""
    if len(mesh.axis_names) == 1:
        whole = NamedSharding(mesh, PartitionSpec())
        return jax.tree.map(lambda _: whole, tree)
    given = dict(chosen)

    def sharding(path: jax.tree_util.KeyPath, x: Any) -> NamedSharding:
        spec = list(_spec_of(_names(path), jnp.shape(x), mesh, given))
        while spec and not spec[-1]:  # As JAX spells the shardings of its results.
            spec.pop()
        return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in spec)))

    return jax.tree.map_with_path(sharding, tree)


def over_replicas_too(shape: Shape, sharding: NamedSharding) -> NamedSharding:
    """The replicas divide each shard among them, if they can."""
    mesh, spec = sharding.mesh, sharding.spec
    if not spec or shape[len(spec) - 1] % mesh.size:
        return sharding
    axes, _ = _within_replica(mesh)
    return NamedSharding(mesh, PartitionSpec(*spec[:-1], (*axes, CLIENTS)))


def chosen_for(params: PyTree, mesh: Mesh, chosen: Chosen) -> dict[Any, tuple[Shape, Spec]]:
    """Entries for the weights that lie on such a mesh, unless `chosen` has them already."""
    given, found = dict(chosen), {}
    for path, x in jax.tree.leaves_with_path(params):
        own = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
        if own is not None and has_axes_of(mesh, own):
            spec = tuple(tuple(name for name in axes if name != CLIENTS) for axes in _spec(x))
            if (x.shape, spec) != given.get(_names(path)):
                found[_names(path)] = (x.shape, spec)
    return found


def has_axes_of(mesh: Mesh, sharding: object) -> bool:
    return isinstance(sharding, NamedSharding) and sharding.mesh.axis_names == mesh.axis_names


def warn_of_lost_sharding(params: PyTree, mesh: Mesh) -> None:
    arrays = (x for x in jax.tree.leaves(params) if not isinstance(x, jax.core.Tracer))
    is_sharded = any(not getattr(x, "is_fully_replicated", True) for x in arrays)
    if is_sharded and len(mesh.axis_names) == 1:
        warnings.warn(
            "these weights are sharded, but each device will get a whole copy. To keep them "
            'sharded, give `federated_averaging` their mesh, with an axis named "clients"',
            stacklevel=4,
        )


def is_within_sharded_replica() -> bool:
    """Whether the program that is being traced has several devices to a client."""
    names = jax.sharding.get_abstract_mesh().axis_names
    return CLIENTS in names and len(names) > 1


def with_rows_divided(batch: PyTree) -> PyTree:
    """Each of a client's devices takes some of the rows, if they divide evenly.

    A model that holds its activations to this makes the compiler fetch each weight as it is needed.
    """
    if not is_within_sharded_replica():
        return batch
    axes, devices = _within_replica(mesh := jax.sharding.get_abstract_mesh())
    rows = NamedSharding(mesh, PartitionSpec(axes))

    def divided(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, rows) if x.ndim and not len(x) % devices else x

    return jax.tree.map(divided, batch)


def part_on(part: Mesh, tree: PyTree) -> PyTree:
    """What some whole replicas hold of each array, as an array on their mesh. Nothing is copied."""

    def own(x: Any) -> Any:
        if isinstance(x, jax.core.Tracer) or not has_axes_of(part, getattr(x, "sharding", None)):
            return x
        shards = [shard.data for shard in x.addressable_shards if shard.device in devices]
        return _assembled(NamedSharding(part, x.sharding.spec), _spec(x), shards)

    devices = set(part.devices.flat)
    return jax.tree.map(own, tree)


def joined_on(whole: Mesh, *trees: PyTree) -> PyTree:
    """Arrays [replicas, ...] on this process's parts of that mesh, as one. Nothing is copied."""

    def joined(*parts: jax.Array) -> jax.Array:
        spec = ((CLIENTS,), *_spec(parts[0])[1:])
        shards = [shard.data for part in parts for shard in part.addressable_shards]
        return _assembled(NamedSharding(whole, PartitionSpec(*spec)), spec, shards)

    return jax.tree.map(joined, *trees)


def _assembled(sharding: NamedSharding, spec: Spec, shards: list[jax.Array]) -> jax.Array:
    counts = (math.prod(sharding.mesh.shape[name] for name in axes) for axes in spec)
    shape = tuple(size * count for size, count in zip(shards[0].shape, counts, strict=True))
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _spec_of(
    path: tuple[str, ...], shape: Shape, mesh: Mesh | AbstractMesh, given: dict[Any, Any]
) -> Spec:
    """That of the weight with whose path and shape its own end, or else the usual one."""
    for start in range(len(path) + 1):
        own, spec = given.get(path[start:], (None, ()))
        if own == shape[len(shape) - len(spec) :]:
            return ((),) * (len(shape) - len(spec)) + spec
    axes, devices = _within_replica(mesh)
    divided = _axis_to_divide(shape, devices)
    return tuple(axes if axis == divided else () for axis in range(len(shape)))


def _axis_to_divide(shape: Shape, devices: int) -> int | None:
    """A matrix's rows, which are gathered without a transpose, or else the last axis that is even.

    The first axes may count clients, or the blocks that a loop visits.
    """
    if len(shape) < 2 and math.prod(shape) < _LEAST_SHARDED_VECTOR:
        return None
    even = [axis for axis, size in enumerate(shape) if size and not size % devices]
    if (rows := len(shape) - 2) in even and shape[rows] >= _LEAST_ROWS:
        return rows
    return even[-1] if even else None


def _spec(x: Any) -> Spec:
    entries = (*x.sharding.spec, *[None] * x.ndim)[: x.ndim]
    return tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in entries)


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(dotted((key,)) for key in path)


def _within_replica(mesh: Mesh | AbstractMesh) -> tuple[tuple[str, ...], int]:
    """The other axes than the clients', and how many devices they span."""
    axes = tuple(name for name in mesh.axis_names if name != CLIENTS)
    return axes, math.prod(mesh.shape[name] for name in axes)
