"""Where clients run: the devices, and how many clients one device trains at once."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

CLIENTS = PartitionSpec("clients")
REPLICATED = PartitionSpec()

_WIDEST_CHUNK = 256
_CHUNK_MEMORY_SHARE = 0.25


def core_count() -> int:
    """The cores that this process may use, which under a scheduler are not all the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_cpu_cores(devices: int | None = None) -> None:
    """Makes each CPU core a JAX device, so that clients train side by side.

    It works only before JAX first computes, and never overrides a device count that was set
    through JAX's own settings. `federated_averaging` calls it too, which may be too late.

    Args:
      devices: How many CPU devices to make. The default is one for each core of this process.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags:
        return
    with contextlib.suppress(RuntimeError):  # JAX has started.
        jax.config.update("jax_num_cpu_devices", devices or core_count())


def client_mesh(mesh: Mesh | None = None) -> Mesh:
    """One automatic axis over the devices of `mesh`, whatever its own axes and their types."""
    if mesh is None:
        use_cpu_cores()
    devices = np.array(jax.devices()) if mesh is None else mesh.devices.ravel()
    return Mesh(devices, ("clients",), axis_types=(AxisType.Auto,))


def own_part(mesh: Mesh) -> Mesh:
    """The devices of `mesh` that belong to this process."""
    return client_mesh(mesh.local_mesh) if mesh.is_multi_process else mesh


def own_copy(replicated: PyTree, mesh: Mesh) -> PyTree:
    """Arrays that are replicated over `mesh`, as arrays on `own_part(mesh)`. Nothing is copied."""
    if not mesh.is_multi_process:
        return replicated
    sharding = NamedSharding(own_part(mesh), REPLICATED)
    return jax.tree.map(lambda x: _reassembled(x, x.shape, sharding), replicated)


def joined_rows(own_rows: PyTree, mesh: Mesh) -> PyTree:
    """Each process's [own devices, ...] as one [devices, ...] on `mesh`. Nothing is copied."""
    if not mesh.is_multi_process:
        return own_rows
    own_rows, sharding = shard(own_rows, own_part(mesh)), NamedSharding(mesh, CLIENTS)
    return jax.tree.map(lambda x: _reassembled(x, (mesh.size, *x.shape[1:]), sharding), own_rows)


def _reassembled(x: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    parts = [part.data for part in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    return jax.device_put(tree, NamedSharding(mesh, REPLICATED))


def keep_replicated(tree: PyTree, mesh: Mesh) -> PyTree:
    """`replicate`, inside a jitted function."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, REPLICATED))


def shard(tree: PyTree, mesh: Mesh) -> PyTree:
    """Deals the leading axis of every leaf out over the devices."""
    return jax.device_put(tree, NamedSharding(mesh, CLIENTS))


def jit_on(mesh: Mesh, function: Callable[..., PyTree], **options: Any) -> Callable[..., PyTree]:
    """`jax.jit` on `mesh`, also where the caller's arrays or current mesh belong to another."""
    jitted = jax.jit(function, **options)

    def call(*args: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jitted(*jax.tree.map(lambda x: _moved_to(mesh, x), args))

    return call


def _moved_to(mesh: Mesh, x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        own = jax.typeof(x).sharding.mesh
        return x if own.empty or own == mesh.abstract_mesh else replicate(x, mesh)
    if not (isinstance(x, jax.Array) and x.committed) or getattr(x.sharding, "mesh", None) == mesh:
        return x
    keep_sharded = not x.is_fully_replicated and len(x) % mesh.size == 0
    return shard(x, mesh) if keep_sharded else replicate(x, mesh)


def on_each_device(function: Callable[..., PyTree], mesh: Mesh) -> Callable[..., PyTree]:
    """Runs `function(shared, *own)` on every device, with its slice of each of `own`."""

    def run(shared: PyTree, *own: PyTree) -> PyTree:
        # With check_vma=True, JAX sums the gradient of replicated weights over the devices,
        # which would mix clients before they are clipped.
        return jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(REPLICATED, *[CLIENTS] * len(own)),
            out_specs=CLIENTS,
            check_vma=False,
        )(shared, *own)

    return run


def side_by_side(function: Callable[..., PyTree], *clients: PyTree) -> PyTree:
    """`vmap`, but for a lone client: vmapped, a `lax.cond` would compute both its branches."""
    if len(jax.tree.leaves(clients)[0]) > 1:
        return jax.vmap(function)(*clients)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], clients)))


def default_chunk_width(mesh: Mesh, client_bytes: Callable[[], int]) -> int:
    """One client at a time on a CPU, whose cache holds no more; elsewhere as many as fit."""
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        return 1
    room = _CHUNK_MEMORY_SHARE * (device.memory_stats() or {}).get("bytes_limit", 0)
    return int(np.clip(room // client_bytes(), 1, _WIDEST_CHUNK))
