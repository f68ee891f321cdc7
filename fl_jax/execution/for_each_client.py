"""The one executor: runs a program for each client of a cohort, and sums what they return.

Each replica of the model, which is mostly one device, takes its own clients at its own pace.
Memory follows the chunk and the wave, never the cohort.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, PyTree

from fl_jax.errors import UsageError
from fl_jax.execution.batches import CHUNK, WithBatch, with_micro_batches, with_one_batch
from fl_jax.execution.client_store import ClientStore
from fl_jax.execution.convolutions import with_fast_convolutions
from fl_jax.execution.placement import Placement
from fl_jax.execution.ragged_wave import in_one_shape
from fl_jax.execution.replicas import jit_apart, on_each_replica
from fl_jax.execution.wave import (
    AnyWave,
    DenseWave,
    Participant,
    RaggedWave,
    SegmentTable,
    Wave,
)
from fl_jax.performance import traced_performance
from fl_jax.trees.axes import sum_leading_axis, take, with_leading_axis
from fl_jax.trees.jaxprs import collectives_over
from fl_jax.trees.layers import byte_count

_WAVES_IN_FLIGHT = 3
# A device gets about so much of its clients' memories at a time, and always a whole chunk's.
_RECALLED_BYTES = 16 * 2**20


class ClientProgram(Protocol):
    """Pure functions of one client. `shared` is what all clients get."""

    @property
    def client_part(self) -> object:
        """All that these functions read of it. Programs whose parts are equal are compiled once."""

    def start(self, shared: PyTree, example: PyTree) -> PyTree:
        """A client's state before its first step. `example` is a batch, for its shapes alone."""

    def recall(self, shared: PyTree, state: PyTree, memory: PyTree) -> PyTree:
        """That state, for a client who has a memory from an earlier round."""

    def step(
        self, shared: PyTree, state: PyTree, client: Participant, with_batch: WithBatch
    ) -> PyTree:
        """Its state after one more step."""

    def finish(self, shared: PyTree, state: PyTree, client: Participant) -> tuple[PyTree, PyTree]:
        """What is summed over clients, and what is kept for each. Padding takes no step before."""

    def footprint(self, shared: PyTree, example: PyTree) -> tuple[Callable[[], int], int]:
        """The bytes that a step needs, to be found on demand, and those that clients share."""


class Recalled(NamedTuple):
    """The memories of the clients in some successive segments of a wave.

    Attributes:
      first: The number of the first of those segments.
      is_known, memories: With leaves [segments, width, ...]. A newcomer's memory is zero.
    """

    first: Any
    is_known: Any
    memories: PyTree


class Executor:
    """Compiles once for each shape of wave. It also works inside a jitted function."""

    def __init__(
        self, program: ClientProgram, placement: Placement, clients_per_chunk: int | None
    ) -> None:
        self.program, self.placement, self.clients_per_chunk = program, placement, clients_per_chunk
        self._ragged_widths = dict[object, int]()
        # Several programs need its shapes, and jit traces it only once.
        self._finish = jax.jit(self._finish_chunk)
        self._from_dense = placement.jit(self._wave_from_dense)
        self._room = placement.jit(on_each_replica(self._room_for, placement))
        run_wave = _as_compiled(self._run_wave)
        self.run_wave = placement.jit(on_each_replica(run_wave, placement), donate_argnums=(1, 2))
        self._run_wave_apart = jit_apart(run_wave, placement, donate_argnums=(1, 2))

    @property
    def made_from(self) -> object:
        return self.program.client_part, self.placement, self.clients_per_chunk

    def __call__(
        self,
        shared: PyTree,
        waves: Iterable[AnyWave],
        store: ClientStore | None = None,
        keep: Callable[[PyTree], None] = lambda _: None,
    ) -> PyTree:
        """Each replica's sum, with leaves [replicas, ...]. None if there was no wave.

        Args:
          store: What the clients remember.
          keep: Gets what is kept for each client, a part at a time, with leaves
            [replicas, segments, width, ...]. They are zero for clients who have not finished there.
        """
        totals: PyTree = None
        states: PyTree = None
        width, in_flight = 0, collections.deque[tuple[Array, PyTree]]()
        for wave, run_wave in self._ready_to_run(shared, waves):
            # The chunks of one width all end before those of another begin.
            if wave.width != width:
                zeros, room = self._room(shared, wave)
                totals = zeros if totals is None else totals
                states, width = room, wave.width
                del zeros, room
            for recalled in [None] if store is None else self._recalled_for(wave, store):
                totals, states, kept, done = run_wave(shared, totals, states, wave, recalled)
                # Dispatch runs ahead of the devices. Unchecked, every wave would sit there.
                in_flight.append((done, kept))
                if len(in_flight) > _WAVES_IN_FLIGHT:
                    keep(jax.block_until_ready(in_flight.popleft())[1])
        for _, kept in in_flight:
            keep(kept)
        return totals

    def chunk_width(self, shared: PyTree, example: PyTree, clients: int) -> int:
        """How many of its `clients` a device takes at once, if their batches are like `example`."""
        if self.clients_per_chunk:
            return min(self.clients_per_chunk, clients)
        footprint = self.program.footprint(shared, example)
        widest = self.placement.default_chunk_width(*footprint, clients)
        # In powers of two, so that like shapes get the same width and can share a program.
        chunks = -(-clients // 2 ** (widest.bit_length() - 1))
        return -(-clients // chunks)

    def _ready_to_run(
        self, shared: PyTree, waves: Iterable[AnyWave]
    ) -> Iterator[tuple[Wave, Callable[..., PyTree]]]:
        """Each with its program. Replicas can keep in step where all batches have one shape."""
        for wave in waves:
            if isinstance(wave, DenseWave):
                yield self._from_dense(shared, wave), self.run_wave
            elif isinstance(wave, RaggedWave):
                yield from ((part, self.run_wave) for part in self._from_ragged(shared, wave))
            else:
                yield wave, self._run_wave_apart

    def _from_ragged(self, shared: PyTree, wave: RaggedWave) -> Iterator[Wave]:
        replicas, like = self.placement.replicas, wave.batches.like
        clients = -(-wave.batches.usual_clients // replicas)
        # The width may take a trace of the loss to find.
        sizes = (clients, *(x.shape for x in jax.tree.leaves((shared, like))))
        if sizes not in self._ragged_widths:
            with self.placement.tracing():
                self._ragged_widths[sizes] = self.chunk_width(shared, like, clients)
        return map(self.placement.shard, in_one_shape(wave, replicas, self._ragged_widths[sizes]))

    def _recalled_for(self, wave: Wave, store: ClientStore) -> Iterator[Recalled]:
        """In parts of one size, so that the number of a wave's clients compiles nothing."""
        counts, begins, ids = jax.device_get(
            (wave.count, wave.segments.begins, wave.segments.clients.id)
        )
        room = ids.shape[1]
        size = int(np.clip(_RECALLED_BYTES // (wave.width * byte_count(store.like)), 1, room))
        for first in range(0, counts.max(), size):
            numbers = first + np.arange(size)
            own = np.minimum(numbers, room - 1)
            is_wanted = begins[:, own] & (numbers[None] < counts[:, None])
            found = store.read(ids[:, own], is_wanted[..., None])
            yield self.placement.shard(Recalled(np.full(len(ids), first, counts.dtype), *found))

    # On one replica

    def _run_wave(
        self, shared: PyTree, total: PyTree, states: PyTree, wave: Wave, recalled: Recalled | None
    ) -> tuple[PyTree, PyTree, PyTree, Array]:
        """All its segments, or those that are `recalled`.

        `states` are those of the chunk that the call before left unfinished, if it did.
        """
        newcomers = self._first_states(shared, wave)
        first, room = 0, len(wave.segments.first)
        if recalled is not None:
            first, room = recalled.first, len(recalled.is_known)

        def run_segment(number: Array, carried: PyTree) -> PyTree:
            total, states, records = carried
            segment, fresh, place = take(wave.segments, number), newcomers, number - first
            if recalled is not None:
                fresh = self._recall(shared, fresh, *take(recalled[1:], place))
            going_on = fresh if wave.one_step else optax.tree.where(segment.begins, fresh, states)
            trained = self._take_steps(shared, going_on, wave, segment)
            summed, kept = self._finish(shared, trained, segment)
            records = jax.tree.map(lambda x, own: x.at[place].set(own), records, kept)
            return optax.tree.add(total, summed), states if wave.one_step else trained, records

        _, kept = jax.eval_shape(self._finish, shared, newcomers, take(wave.segments))
        records = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), kept)
        stop = jnp.minimum(wave.count, first + room)
        results = jax.lax.fori_loop(first, stop, run_segment, (total, states, records))
        return *self.placement.keep_sharded(results), wave.count

    def _recall(self, shared: PyTree, states: PyTree, is_known: Array, memories: PyTree) -> PyTree:
        def recall(state: PyTree, is_known: Array, memory: PyTree) -> PyTree:
            return optax.tree.where(is_known, self.program.recall(shared, state, memory), state)

        return _each_of_chunk(recall, states, is_known, memories)

    def _take_steps(
        self, shared: PyTree, states: PyTree, wave: Wave, segment: SegmentTable
    ) -> PyTree:
        def step_chunk(carried: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            index, states = carried

            def step_client(
                state: PyTree, client: Participant, real: Array, offsets: PyTree
            ) -> PyTree:
                with_batch = functools.partial(with_micro_batches, wave, index)
                if step.in_step is None:
                    with_batch = functools.partial(with_one_batch, wave, step.shape, offsets)
                stepped = self.program.step(shared, state, client, with_batch)
                return stepped if wave.width == 1 else optax.tree.where(real, stepped, state)

            step = take(wave.steps, index)
            offsets = step.offsets if step.in_step is None else ()
            states = _each_of_chunk(step_client, states, segment.clients, step.mask, offsets)
            states = self.placement.keep_sharded(states)
            return index + (1 if step.in_step is None else step.in_step), states

        start = (segment.first, states)
        if wave.one_step:  # Outside a loop, XLA goes from the gradient straight to the update.
            return step_chunk(start)[1]
        return jax.lax.while_loop(lambda carried: carried[0] < segment.stop, step_chunk, start)[1]

    def _finish_chunk(
        self, shared: PyTree, states: PyTree, segment: SegmentTable
    ) -> tuple[PyTree, PyTree]:
        finish = functools.partial(self.program.finish, shared)
        each = _each_of_chunk(finish, states, segment.clients)
        summed, kept = optax.tree.where(segment.ends, each, optax.tree.zeros_like(each))
        if len(segment.clients.id) == 1:
            return summed, with_leading_axis(kept)
        return sum_leading_axis(summed), kept

    def _first_states(self, shared: PyTree, wave: Wave) -> PyTree:
        example = wave.batch(take(wave.steps.offsets, (0, 0)), shape=0)
        state = self.program.start(shared, example)
        chunk = (wave.width,) if wave.width > 1 else ()
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*chunk, *jnp.shape(x))), state)

    def _room_for(self, shared: PyTree, wave: Wave) -> tuple[PyTree, PyTree]:
        """A sum of no clients, and room for a chunk's states."""
        states = self._first_states(shared, wave)
        total, _ = jax.eval_shape(self._finish, shared, states, take(wave.segments))
        return self.placement.keep_sharded((optax.tree.zeros_like(total), states))

    # On all replicas

    def _wave_from_dense(self, shared: PyTree, dense: DenseWave) -> Wave:
        def on_replica(shared: PyTree, own: DenseWave) -> Wave:
            width = clients = len(own.step_mask)
            if own.begins and own.ends:  # Otherwise all their states must last to the next wave.
                width = self.chunk_width(shared, take(own.batches, (0, 0)), clients)
            return own.as_wave(width)

        return on_each_replica(on_replica, self.placement)(
            shared, dense.dealt(self.placement.replicas)
        )


def across_processes(own_totals: PyTree, everywhere: Placement) -> PyTree:
    """Each process runs its own waves, so they need not agree on their number or shapes."""
    if own_totals is None and everywhere.is_multi_process:
        raise ValueError("each process needs at least one wave, if only of padding")
    if everywhere.is_cpu:
        # XLA aborts when one CPU device waits 40 s for another in the all-reduce that follows.
        jax.block_until_ready(own_totals)
    return everywhere.joined(own_totals)


def _each_of_chunk(function: Callable[..., PyTree], states: PyTree, *own: PyTree) -> PyTree:
    """`vmap` over a chunk's clients. The state of a chunk of one has no axis for them.

    XLA would copy all its weights in each step to add one, and a `cond` would take both branches.
    """
    if len(jax.tree.leaves(own)[0]) == 1:
        return function(states, *take(own))
    return jax.vmap(function, axis_name=CHUNK)(states, *own)


def _as_compiled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Refuses a program through which one device's clients could reach another's, and tunes it."""

    @functools.wraps(function)
    def compiled(*arguments: PyTree) -> PyTree:
        program, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        if name := next(collectives_over("clients", program.jaxpr), None):
            raise UsageError(
                f'The loss or the client optimizer uses `{name}` over the axis "clients". Remove '
                "it: ε needs each client's update to depend on that client alone."
            )
        if traced_performance().own_convolutions:
            program = with_fast_convolutions(program)
        leaves = jaxpr_as_fun(program)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return compiled
