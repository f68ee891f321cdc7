"""A short round on one shape, compiled to find its memory, and run on zeros to find its time."""

import dataclasses
import functools
import math
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.execution.placement import Placement
from fl_jax.execution.sharding import CLIENTS
from fl_jax.execution.wave import DenseWave, Participant
from fl_jax.federated.placed_server import state_shardings
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.privacy.gaussian import GENERATOR
from fl_jax.speech.batch import Batch
from fl_jax.trees.parts import with_frozen

_STEPS = 5


class Times(NamedTuple):
    """The seconds of the server's part of a round, of a chunk's own costs, and of one step."""

    server: float
    chunk: float
    step: float


class CompiledRound:
    """Each replica has a chunk of `width` clients. Of `state` and `batch`, only shapes count.

    One that is not `for_timing` has the same buffers, and on a CPU compiles sooner to slower code.
    """

    def __init__(
        self,
        algorithm: FederatedAveraging,
        state: ServerState,
        batch: Batch,
        width: int,
        *,
        for_timing: bool,
    ) -> None:
        placement, self._bytes_of_other_replicas = algorithm.placement, 0
        if placement.is_sharded:  # In a run, each replica has a program of its own.
            among_all, placement = placement, Placement(placement.local.mesh_of(0))
            alone, shared = (_bytes_on_device(state, x) for x in (placement, among_all))
            self._bytes_of_other_replicas = alone - shared
            algorithm = FederatedAveraging(algorithm.algorithm, placement, width)
        leading = (width * placement.replicas, _STEPS)

        def whole_round(
            own: ServerState, params: PyTree, wave: DenseWave, key: PRNGKeyArray
        ) -> ServerState:
            state = own._replace(params=with_frozen(own.params, params))
            noise_key = jax.random.wrap_key_data(jax.random.bits(key, (4,)), impl=GENERATOR)
            return algorithm.unguarded_round(state, wave, key, noise_key)[0]

        def outlines(tree: PyTree, shardings: PyTree) -> PyTree:
            def outline(x: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

            return jax.tree.map(outline, tree, jax.tree.broadcast(shardings, tree))

        mesh, key = placement.mesh, jax.random.key(0)
        batches = jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading + x.shape, x.dtype), batch)
        clients = Participant(np.zeros(leading[0], "uint32"), np.ones(leading[0], "float32"))
        wave = DenseWave(batches, np.ones(leading, bool), clients)
        wave = outlines(wave, NamedSharding(mesh, PartitionSpec(CLIENTS)))
        key = outlines(key, NamedSharding(mesh, PartitionSpec()))
        state = outlines(state, state_shardings(state, placement))
        self._inputs = (algorithm.trained(state), state.params, wave, key)
        with placement.tracing():
            lowered = jax.jit(whole_round, donate_argnums=0).lower(*self._inputs)
        options: dict[str, Any] = {}
        if not placement.is_present:
            # XLA tunes its own matrix kernels on a device. Without one, cuBLAS's stand in for them.
            options["xla_gpu_enable_triton_gemm"] = False
        elif placement.device.platform == "cpu" and not for_timing:
            options = {
                "xla_backend_optimization_level": 0,
                "xla_llvm_disable_expensive_passes": True,
            }
        self.program = lowered.compile(options)

    def peak_bytes(self) -> int:
        """On one device. The new state takes the memory of the old one, as in a run."""
        memory = self.program.memory_analysis()
        assert memory is not None
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        held -= self._bytes_of_other_replicas
        return held - memory.alias_size_in_bytes + memory.temp_size_in_bytes

    def times(self) -> Times:
        nobody, one, several = (min(self._seconds(n) for _ in range(3)) for n in (0, 1, _STEPS))
        step = max(several - one, 0) / (_STEPS - 1)
        return Times(nobody, max(one - step - nobody, 0), step)

    def _seconds(self, steps: int) -> float:
        inputs = jax.block_until_ready(self._zeros(steps))
        return timeit.timeit(lambda: jax.block_until_ready(self.program(*inputs)), number=1)

    @functools.cached_property
    def _zeros(self) -> Callable[[int], PyTree]:
        """Inputs with so many real steps. Made one by one, each shape would compile on its own."""

        def zeros(steps: jax.Array) -> PyTree:
            own, params, wave, key = jax.tree.map(
                lambda x: jnp.zeros(x.shape, x.dtype), self._inputs
            )
            mask = jnp.broadcast_to(jnp.arange(_STEPS) < steps, wave.step_mask.shape)
            return own, params, dataclasses.replace(wave, step_mask=mask), key

        return jax.jit(zeros, out_shardings=jax.tree.map(lambda x: x.sharding, self._inputs))


def _bytes_on_device(state: ServerState, placement: Placement) -> int:
    def of_shard(x: jax.ShapeDtypeStruct, sharding: NamedSharding) -> int:
        return math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize

    return sum(jax.tree.leaves(jax.tree.map(of_shard, state, state_shardings(state, placement))))
