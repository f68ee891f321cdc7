"""Runs a function on every replica of the model, each with its own clients.

A sharded replica cannot use `shard_map` over the clients' axis alone. The compiler would shift
values with collective permutes that wait for all devices, and replicas that take unlike numbers of
steps would deadlock. So they either keep in step, or each runs a program of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from fl_jax.execution.placement import Placement
from fl_jax.execution.sharding import CLIENTS, joined_on, part_on
from fl_jax.trees.axes import take, with_leading_axis

Function = Callable[..., PyTree]


def on_each_replica(function: Function, placement: Placement) -> Function:
    """`function(shared, *own)` in one program. `own` and the results have an axis of replicas."""
    mesh, is_sharded = placement.mesh, placement.is_sharded
    if is_sharded and placement.replicas == 1:
        return _on_own_part(function)

    @functools.wraps(function)  # Its name, for profiles.
    def run(shared: PyTree, *own: PyTree) -> PyTree:
        if is_sharded:
            return jax.vmap(functools.partial(function, shared), spmd_axis_name=CLIENTS)(*own)
        # With check_vma=True, JAX sums the gradient of replicated weights over the devices, which
        # would mix clients before they are clipped.
        return jax.shard_map(
            _on_own_part(function),
            mesh=mesh,
            in_specs=(PartitionSpec(), *[PartitionSpec(CLIENTS)] * len(own)),
            out_specs=PartitionSpec(CLIENTS),
            check_vma=False,
        )(shared, *own)

    return run


def jit_apart(function: Function, placement: Placement, **options: Any) -> Function:
    """The same, jitted, for replicas that take unlike branches: in step, each would take all."""
    if not placement.is_sharded:
        return placement.jit(on_each_replica(function, placement), **options)
    meshes = list(map(placement.mesh_of, range(placement.replicas)))
    programs = [Placement(mesh).jit(_on_own_part(function), **options) for mesh in meshes]

    def dealt(x: Any) -> jax.Array:
        return x if isinstance(x, jax.Array) and x.committed else placement.shard(x)

    def run(shared: PyTree, *own: PyTree) -> PyTree:
        arguments = (shared, *jax.tree.map(dealt, own))
        # All are cut before any is donated.
        each = [part_on(mesh, arguments) for mesh in meshes]
        results = [program(*part) for program, part in zip(programs, each, strict=True)]
        return joined_on(placement.mesh, *results)

    return run


def _on_own_part(function: Function) -> Function:
    """Hides the axis of replicas, which on a replica has length 1."""
    return functools.wraps(function)(
        lambda shared, *own: with_leading_axis(function(shared, *take(own)))
    )
