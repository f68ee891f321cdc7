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
from fl_jax.execution import processes, sharding
from fl_jax.execution.programs import jit_by_value
from fl_jax.execution.sharding import CLIENTS
from fl_jax.performance import Performance, performance_on
from fl_jax.trees.axes import division_of

_BY_CLIENTS = PartitionSpec(CLIENTS)

# Of `matmul_rate`, about what a round of a large model reaches; see docs/scaling.md.
SHARE_OF_LIMIT = 0.4
# The accelerators of a host that a dry run plans for.
IN_A_HOST = 8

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
    """Devices along automatic axes. Clients are dealt out over the one that is named "clients".

    The devices along any others are a replica: they hold one copy of the model between them.

    Attributes:
      chosen: The shardings that the user gave to weights.
    """

    mesh: Mesh
    chosen: sharding.Chosen = ()

    @classmethod
    def over(cls, mesh: Mesh | None = None) -> Self:
        """Without an axis for clients, each device of `mesh` is a replica. The default is all."""
        if mesh is None:
            use_cpu_cores()
        devices, names = np.ravel(jax.devices() if mesh is None else mesh.devices), (CLIENTS,)
        if mesh is not None and mesh.shape.get(CLIENTS, mesh.size) < mesh.size:
            devices, names = mesh.devices, mesh.axis_names
        placement = cls(Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names)))
        for replica in map(placement.devices_of, range(placement.replicas)):
            if len({device.process_index for device in replica}) > 1:
                raise UsageError(
                    "The devices that train one client must belong to one process. Lay the mesh's "
                    'axis "clients" across the processes.'
                )
        return placement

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

    def in_replicas_of(self, devices_per_client: int) -> Self:
        """The same devices. Neighbours, which have the quickest links, make a replica."""
        if self.local.size % devices_per_client:
            raise UsageError(
                f"devices_per_client={devices_per_client} must divide the {self.local.size} "
                "devices of a process. Change it, or `devices`."
            )
        by_process = sorted(self.mesh.devices.flat, key=lambda device: device.process_index)
        return self.over(Mesh(np.reshape(by_process, (-1, devices_per_client)), (CLIENTS, "model")))

    def following(self, params: PyTree) -> Self:
        """One under which these weights keep their sharding, as do all arrays that mirror them."""
        if self.is_sharded and (new := sharding.chosen_for(params, self.mesh, self.chosen)):
            return dataclasses.replace(self, chosen=tuple((dict(self.chosen) | new).items()))
        return self

    def has_placed(self, params: PyTree) -> bool:
        """Whether they lie as `place` would leave them. A tracer does not show that."""

        def is_placed(x: Any, wanted: NamedSharding) -> bool:
            is_shown = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
            return not is_shown or x.sharding.is_equivalent_to(wanted, x.ndim)

        wanted = sharding.shardings_of(params, self.mesh, self.chosen)
        return jax.tree.all(jax.tree.map(is_placed, params, wanted))

    # The devices

    @property
    def size(self) -> int:
        return self.mesh.size

    @property
    def replicas(self) -> int:
        return self.mesh.shape[CLIENTS]

    @property
    def devices_per_client(self) -> int:
        return self.size // self.replicas

    @property
    def is_sharded(self) -> bool:
        return len(self.mesh.axis_names) > 1

    def devices_of(self, replica: int) -> list[Any]:
        return list(self.mesh_of(replica).devices.flat)

    def mesh_of(self, replica: int) -> Mesh:
        """Its axis for clients has length 1."""
        names = self.mesh.axis_names
        own = self.mesh.devices.take([replica], axis=names.index(CLIENTS))
        return Mesh(own, names, axis_types=self.mesh.axis_types)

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
        own = self.local.in_replicas_of(1)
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
        own_bytes = client_bytes() / self.devices_per_client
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
        return Placement(self.mesh.local_mesh, self.chosen) if self.is_multi_process else self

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

    def place(self, tree: PyTree) -> PyTree:
        """Weights, or a state: a copy for each replica, sharded over its devices."""
        shardings = sharding.shardings_of(tree, self.mesh, self.chosen)
        if not self.is_multi_process:
            return jax.device_put(tree, shardings)

        def placed(x: Any, wanted: NamedSharding) -> jax.Array:
            is_array = isinstance(x, jax.Array)
            if isinstance(x, jax.core.Tracer) or (is_array and not x.is_fully_addressable):
                return jax.device_put(x, wanted)
            # `device_put` would gather every process's copy, to check that they are the same.
            own = x if is_array else np.asarray(x)
            return jax.make_array_from_callback(own.shape, wanted, lambda index: own[index])

        return jax.tree.map(placed, tree, shardings)

    def keep_placed(self, tree: PyTree) -> PyTree:
        """`place`, inside a jitted function."""
        shardings = sharding.shardings_of(tree, self.mesh, self.chosen)
        return jax.lax.with_sharding_constraint(tree, shardings)

    def keep_sharded(self, tree: PyTree) -> PyTree:
        """The same, inside a function that `on_each_replica` runs."""
        if not self.is_sharded:
            return tree
        shardings = sharding.shardings_of(tree, jax.sharding.get_abstract_mesh(), self.chosen)
        return jax.lax.with_sharding_constraint(tree, shardings)

    def division_of(self, tree: PyTree) -> PyTree:
        """Shardings for what only the server needs: a slice of each large leaf on each device."""
        if not self.is_sharded:
            return jax.tree.map(lambda x: division_of(np.shape(x), self.mesh), tree)
        shardings = sharding.shardings_of(tree, self.mesh, self.chosen)
        if self.chosen:  # A user's shardings stay exactly as they are.
            return shardings
        return jax.tree.map(
            lambda x, own: sharding.over_replicas_too(np.shape(x), own), tree, shardings
        )

    def keep_divided(self, tree: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, self.division_of(tree))

    def shard(self, tree: PyTree) -> PyTree:
        """Deals the first axis of every leaf out over the replicas."""
        return jax.device_put(tree, NamedSharding(self.mesh, _BY_CLIENTS))

    def from_parts(self, parts: list[list[jax.Array]]) -> jax.Array:
        """Each replica's [1, ...], on each of its devices, as one array. Nothing is copied."""
        arrays = [array for own in parts for array in own]
        shape = (self.replicas, *arrays[0].shape[1:])
        return jax.make_array_from_single_device_arrays(
            shape, NamedSharding(self.mesh, _BY_CLIENTS), arrays
        )

    def local_copy(self, placed: PyTree) -> PyTree:
        """Arrays of which each replica has a copy, as arrays on `local`. Nothing is copied."""
        return sharding.part_on(self.local.mesh, placed) if self.is_multi_process else placed

    def joined(self, own: PyTree) -> PyTree:
        """Each process's [own replicas, ...] as one [replicas, ...]. Nothing is copied."""
        if not self.is_multi_process:
            return own
        return sharding.joined_on(self.mesh, own if self.is_sharded else self.local.shard(own))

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

    def _moved_here(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            own, is_dealt = jax.typeof(x).sharding, False
            if own.mesh.empty or own.mesh == self.mesh.abstract_mesh:
                return x
        else:
            is_placed = isinstance(x, jax.Array) and x.committed
            if not is_placed or getattr(x.sharding, "mesh", None) == self.mesh:
                return x
            own, is_dealt = x.sharding, not x.is_fully_replicated and not len(x) % self.replicas
        if self.is_sharded and sharding.has_axes_of(self.mesh, own):
            return jax.device_put(x, NamedSharding(self.mesh, own.spec))
        return self.shard(x) if is_dealt else self.place(x)
