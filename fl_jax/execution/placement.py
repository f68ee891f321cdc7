"""Where a round runs: the devices, the processes that own them, and how arrays get there."""

import dataclasses
import functools
import json
import math
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from fl_jax.cores import use_cpu_cores
from fl_jax.errors import UsageError
from fl_jax.execution import processes
from fl_jax.execution.programs import jit_by_value
from fl_jax.performance import Performance, performance_on
from fl_jax.trees.axes import divided

_CLIENTS = PartitionSpec("clients")
_REPLICATED = PartitionSpec()

# Of `matmul_rate`, about what a round of a large model reaches; see docs/scaling.md.
SHARE_OF_LIMIT = 0.4

_WIDEST_CPU_CHUNK, CPU_CACHE_BYTES = 16, 4 * 2**20
# What JAX takes of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_SHARE_FOR_JAX = 0.75
_CHUNK_MEMORY_SHARE = 0.2
# For an accelerator that does not tell its memory.
_USUAL_MEMORY_BYTES = 12 * 2**30
# A step that touches this much takes about as long for that as for launching its kernels.
_BYTES_WORTH_THE_LAUNCHES = 2**29
# A step that touches this much memory keeps an accelerator busy.
_BYTES_TO_FILL_ACCELERATOR = 2 * 2**30


@dataclasses.dataclass(frozen=True)
class Placement:
    """Devices along one automatic axis, over which clients are dealt out."""

    mesh: Mesh

    @classmethod
    def over(cls, mesh: Mesh | None = None) -> Self:
        """The devices of `mesh`, whatever its own axes and their types. The default is all."""
        if mesh is None:
            use_cpu_cores()
        devices = np.array(jax.devices()) if mesh is None else mesh.devices.ravel()
        return cls(Mesh(devices, ("clients",), axis_types=(AxisType.Auto,)))

    @classmethod
    def on_first(cls, devices: int | None) -> Self:
        """That many devices, or all."""
        use_cpu_cores(devices)
        available = jax.devices()
        if devices and devices > len(available):
            raise UsageError(
                f"devices={devices}, but JAX has {len(available)} ({available[0].device_kind}). "
                "Ask for fewer, or leave `devices` out."
            )
        if devices and devices < len(available) and jax.process_count() > 1:
            raise UsageError(
                "A run on several processes uses all their devices: leave `devices` out."
            )
        return cls.over(Mesh(np.array(available[:devices]), ("devices",)))

    # The devices

    @property
    def size(self) -> int:
        return self.mesh.size

    @property
    def device(self) -> Any:
        """One of this process's devices. They are all alike."""
        return self.mesh.local_devices[0]

    @property
    def is_cpu(self) -> bool:
        return self.device.platform == "cpu"

    @property
    def performance(self) -> Performance:
        return performance_on(self.device.platform)

    @property
    def is_present(self) -> bool:
        """False for devices that programs can be compiled for, but not run on."""
        return self.device.client.runtime_type != "compile_only_runtime"

    @property
    def memory_bytes(self) -> int | None:
        """What JAX may use of one accelerator."""
        if not self.is_present:
            return int(_SHARE_FOR_JAX * self.device.device_memory_bytes_limit)
        return (self.device.memory_stats() or {}).get("bytes_limit")

    def matmul_rate(self, dtype: str) -> float:
        """Operations a second of all the devices together, in large matrix products."""
        own = self.local
        size = own.performance.matmul_size
        x = own.shard(jax.random.normal(jax.random.key(0), (own.size * size, size), dtype))
        y = jax.random.normal(jax.random.key(1), (size, size), dtype)
        # A CPU's bfloat16 instructions give float32. Asked for bfloat16, XLA would not use them.
        result = "float32" if own.performance.own_bfloat16_products else dtype
        product = functools.partial(jax.lax.dot, x, y, preferred_element_type=result)
        seconds = timeit.repeat(lambda: product().block_until_ready(), number=1, repeat=8)
        return self.size * 2 * size**3 / min(seconds)

    def default_chunk_width(
        self, client_bytes: Callable[[], int], shared_bytes: int, clients: int
    ) -> int:
        """How many of its `clients` a device should train side by side, at most.

        On a CPU, one, as its cache holds no more. But large frozen weights have to come from memory
        anyway. There clients side by side share that cost, until their own memory outweighs it.
        """
        if not self.performance.wide_chunks:
            if shared_bytes < CPU_CACHE_BYTES:
                return 1
            return int(np.clip(2 * shared_bytes // client_bytes(), 1, _WIDEST_CPU_CHUNK))
        own_bytes = client_bytes()
        # Clients side by side cannot skip work that one of them needs, so a large one goes alone.
        if own_bytes >= _BYTES_TO_FILL_ACCELERATOR:
            return 1
        # Each chunk pays for its launches, and the last of each shape for its empty places. The
        # sum of the two is least at about this width.
        best = math.sqrt(clients * _BYTES_WORTH_THE_LAUNCHES / own_bytes)
        room = _CHUNK_MEMORY_SHARE * (self.memory_bytes or _USUAL_MEMORY_BYTES)
        return max(int(min(best, room / own_bytes)), 1)

    # The processes

    @property
    def is_multi_process(self) -> bool:
        return self.mesh.is_multi_process

    @property
    def is_writer(self) -> bool:
        return processes.is_writer()

    @functools.cached_property
    def local(self) -> "Placement":
        """The devices that belong to this process."""
        return Placement.over(self.mesh.local_mesh) if self.is_multi_process else self

    def own_share(self, items: Any) -> Any:
        """This process's part of a sequence."""
        return items[jax.process_index() :: jax.process_count()]

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, which JSON must be able to hold. Every process has to call it."""
        if jax.process_count() == 1:
            return [value]
        text = np.frombuffer(json.dumps(value).encode().ljust(64), np.uint8)
        texts = self.gather_arrays(text).reshape(jax.process_count(), -1)
        return [json.loads(row.tobytes().rstrip(b"\0")) for row in texts]

    def gather_arrays(self, rows: np.ndarray) -> np.ndarray:
        """All processes' arrays end to end, each followed by zeros. All have to call it."""
        most = int(multihost_utils.process_allgather(np.int32(len(rows))).max())
        # A power of two, since each length is compiled.
        padded = np.zeros((1 << most.bit_length(), *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        return multihost_utils.process_allgather(padded, tiled=True)

    # Arrays

    def replicate(self, tree: PyTree) -> PyTree:
        sharding = NamedSharding(self.mesh, _REPLICATED)
        if not self.is_multi_process:
            return jax.device_put(tree, sharding)

        def replicated(x: Any) -> jax.Array:
            is_array = isinstance(x, jax.Array)
            if isinstance(x, jax.core.Tracer) or (is_array and not x.is_fully_addressable):
                return jax.device_put(x, sharding)
            # `device_put` would gather every process's copy, to check that they are the same.
            own = x if is_array else np.asarray(x)
            return jax.make_array_from_callback(own.shape, sharding, lambda index: own)

        return jax.tree.map(replicated, tree)

    def keep_replicated(self, tree: PyTree) -> PyTree:
        """`replicate`, inside a jitted function."""
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, _REPLICATED))

    def keep_divided(self, tree: PyTree) -> PyTree:
        """Inside a jitted function: a slice of each large leaf on each device."""
        return jax.tree.map(lambda x: divided(x, self.mesh), tree)

    def shard(self, tree: PyTree, axis: int = 0) -> PyTree:
        """Deals one axis of every leaf out over the devices."""
        return jax.device_put(
            tree, NamedSharding(self.mesh, PartitionSpec(*[None] * axis, "clients"))
        )

    def from_parts(self, parts: list[jax.Array]) -> jax.Array:
        """Each device's own [1, ...] as one [devices, ...]. Nothing is copied."""
        shape, sharding = (self.size, *parts[0].shape[1:]), NamedSharding(self.mesh, _CLIENTS)
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    def local_copy(self, replicated: PyTree) -> PyTree:
        """Replicated arrays, as arrays on `local`. Nothing is copied."""
        if not self.is_multi_process:
            return replicated
        sharding = NamedSharding(self.local.mesh, _REPLICATED)
        return jax.tree.map(
            lambda x: _reassembled(x, x.shape, sharding) if isinstance(x, jax.Array) else x,
            replicated,
        )

    def joined(self, own: PyTree) -> PyTree:
        """Each process's [own devices, ...] as one [devices, ...]. Nothing is copied."""
        if not self.is_multi_process:
            return own
        sharding = NamedSharding(self.mesh, _CLIENTS)
        return jax.tree.map(
            lambda x: _reassembled(x, (self.size, *x.shape[1:]), sharding),
            self.local.shard(own),
        )

    # Functions

    def tracing(self) -> AbstractContextManager:
        """What is traced within it takes the branches for these devices."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def jit(self, function: Callable[..., PyTree], **options: Any) -> Callable[..., PyTree]:
        """`jax.jit` here, also where the caller's arrays or current mesh belong elsewhere."""
        jitted = jit_by_value(function, **options)

        def call(*args: PyTree) -> PyTree:
            with self.tracing():
                return jitted(*jax.tree.map(self._moved_here, args))

        return call

    def in_turn(self, result: PyTree) -> PyTree:
        """For the result of a program in which the devices exchange values.

        Several CPU devices share their threads, and deadlock if many such programs are under way.
        """
        return jax.block_until_ready(result) if self.is_cpu and self.size > 1 else result

    def on_each_device(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Runs `function(shared, *own)` on every device, with its slice of each of `own`."""

        @functools.wraps(function)  # Its name, for profiles.
        def run(shared: PyTree, *own: PyTree) -> PyTree:
            # With check_vma=True, JAX sums the gradient of replicated weights over the devices,
            # which would mix clients before they are clipped.
            return jax.shard_map(
                function,
                mesh=self.mesh,
                in_specs=(_REPLICATED, *[_CLIENTS] * len(own)),
                out_specs=_CLIENTS,
                check_vma=False,
            )(shared, *own)

        return run

    @staticmethod
    def own_index() -> jax.Array:
        """Inside `on_each_device`: which device this is."""
        return jax.lax.axis_index("clients")

    def _moved_here(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            own = jax.typeof(x).sharding.mesh
            return x if own.empty or own == self.mesh.abstract_mesh else self.replicate(x)
        is_placed = isinstance(x, jax.Array) and x.committed
        if not is_placed or getattr(x.sharding, "mesh", None) == self.mesh:
            return x
        keep_sharded = not x.is_fully_replicated and len(x) % self.size == 0
        return self.shard(x) if keep_sharded else self.replicate(x)


def _reassembled(x: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    parts = [part.data for part in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)
