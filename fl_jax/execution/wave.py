"""A wave: as many steps of a cohort's clients as the devices hold at once.

Each device takes its clients in chunks, and the clients of a chunk side by side. A segment is the
part of a chunk's steps that lies in one wave.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from fl_jax.execution.sharding import with_rows_divided


class Participant(NamedTuple):
    """What a program is told of a client, besides its batches."""

    id: Any
    weight: Any


class TurnTable(NamedTuple):
    """A device's turns, in order. In each, it computes batches of one shape, one in each lane.

    Unless steps have micro-batches, a turn is a step of a chunk, with a lane for each client.

    Attributes:
      shape: [turns]: an index into the wave's `shapes`.
      offsets: Like a batch, with leaves [turns, lanes]: where each begins in the buffers.
      mask: bool [turns, width]: False for a client that is padding, or has finished.
      in_step: [turns]: how many turns its step has. It is None without micro-batches, as are:
      place, share: [turns, lanes]: whose micro-batch it is, by their place in the chunk, and its
        share of that step's examples. An empty lane's place is the chunk's width.
    """

    shape: Any
    offsets: PyTree
    mask: Any
    in_step: Any = None
    place: Any = None
    share: Any = None


class SegmentTable(NamedTuple):
    """A device's segments, in order.

    Attributes:
      first, stop: [segments]: the range of `TurnTable`.
      begins, ends: bool [segments]: whether it holds its clients' first step, and their last.
      clients: With leaves [segments, width].
    """

    first: Any
    stop: Any
    begins: Any
    ends: Any
    clients: Participant


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wave:
    """The one form that the executor runs. Outside a device, each array has an axis of devices too.

    Attributes:
      buffers: Like a batch. Each leaf holds the batches end to end along its first axis.
      count: How many of the segments are real.
      shapes: For each shape that a batch may have, those of its leaves.
      lanes: Under micro-batches, for each of those shapes, how many lanes it takes.
      one_step: Each segment is one turn, which is its clients' only step.
    """

    buffers: PyTree
    steps: TurnTable
    segments: SegmentTable
    count: Any
    shapes: tuple[tuple[tuple[int, ...], ...], ...] = dataclasses.field(metadata={"static": True})
    lanes: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    one_step: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def width(self) -> int:
        return self.steps.mask.shape[-1]

    def batch(self, offsets: PyTree, shape: int) -> PyTree:
        """On a device: the batch at those offsets, which has the shape of that number."""

        def read(buffer: Array, offset: Array, sizes: tuple[int, ...]) -> Array:
            length = math.prod(sizes) // max(math.prod(buffer.shape[1:]), 1)
            return jax.lax.dynamic_slice_in_dim(buffer, offset, length).reshape(sizes)

        buffers, structure = jax.tree.flatten(self.buffers)
        leaves = map(read, buffers, jax.tree.leaves(offsets), self.shapes[shape])
        return with_rows_divided(jax.tree.unflatten(structure, leaves))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseWave:
    """Clients whose batches all have one shape, as leaves [clients, steps, ...].

    Attributes:
      step_mask: bool [clients, steps]. Masked steps are never computed.
      begins, ends: Whether it holds these clients' first step, and their last.
    """

    batches: PyTree
    step_mask: Any
    clients: Participant
    begins: bool = dataclasses.field(default=True, metadata={"static": True})
    ends: bool = dataclasses.field(default=True, metadata={"static": True})

    def dealt(self, replicas: int) -> "DenseWave":
        """With a first axis of replicas, who get equally many clients, and at least one step."""
        clients, steps = self.step_mask.shape
        extra = (max(-clients % replicas, replicas - clients), max(1 - steps, 0))

        def pad(x: Array) -> Array:
            shape = [size + more for size, more in zip(x.shape, extra, strict=False)]
            room = jnp.zeros_like(x, shape=(*shape, *x.shape[2:]))
            return room.at[tuple(map(slice, x.shape[:2]))].set(x)

        padded = jax.tree.map(pad, self) if any(extra) else self
        each = (clients + extra[0]) // replicas
        return jax.tree.map(lambda x: x.reshape(replicas, each, *x.shape[1:]), padded)

    def as_wave(self, width: int) -> Wave:
        """On a device: its clients in chunks of that width."""
        clients, steps = self.step_mask.shape
        counts, chunks = self.step_mask.sum(axis=1), -(-clients // width)
        is_whole = self.begins and self.ends
        # Longest first, so that clients of like length share a chunk and padding is never reached.
        order = jnp.argsort(-counts) if is_whole else jnp.arange(clients)
        members = jnp.pad(order, (0, chunks * width - clients)).reshape(chunks, width)
        is_real = jnp.arange(chunks * width).reshape(chunks, width) < clients
        lengths = jnp.where(is_real, counts[members], 0)

        def in_order(table: Array) -> Array:
            """From [chunks, width, steps] to [chunks × steps, width]."""
            return table.swapaxes(1, 2).reshape(chunks * steps, width)

        real_steps_first = jnp.argsort(~self.step_mask, axis=1, stable=True)
        offsets = in_order(members[..., None] * steps + real_steps_first[members])
        first = steps * jnp.arange(chunks)
        return Wave(
            jax.tree.map(lambda x: x.reshape(clients * steps, *x.shape[2:]), self.batches),
            TurnTable(
                shape=jnp.zeros(chunks * steps, int),
                offsets=jax.tree.map(lambda _: offsets, self.batches),
                mask=in_order(jnp.arange(steps)[None, None] < lengths[..., None]),
            ),
            SegmentTable(
                first,
                first + lengths.max(axis=1),
                jnp.full(chunks, self.begins),
                jnp.full(chunks, self.ends),
                jax.tree.map(lambda x: x[members], self.clients),
            ),
            count=jnp.count_nonzero(lengths[:, 0]) if is_whole else jnp.asarray(chunks, int),
            shapes=(tuple(x.shape[2:] for x in jax.tree.leaves(self.batches)),),
            one_step=is_whole and steps == 1,
        )


@dataclasses.dataclass(eq=False)
class RaggedBatches:
    """Stands for leaves [clients, steps, ...] that would be mostly padding, until they are read.

    Attributes:
      numbers: [clients, steps]: which batch each step has.
      read: From an array of those numbers to the batches, with that array's axes first.
      usual_clients: How many such clients come at once. It may not follow their data.
    """

    numbers: np.ndarray
    read: Callable[[np.ndarray], PyTree]
    usual_clients: int

    @functools.cached_property
    def like(self) -> PyTree:
        """The shapes and types of one batch."""
        none = self.read(np.zeros(0, int))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), none)

    @functools.cached_property
    def padded(self) -> PyTree:
        """Batches are read from these leaves from now on, since a user may write to them."""
        leaves = self.read(self.numbers)
        self.numbers = np.arange(self.numbers.size).reshape(self.numbers.shape)
        self.read = functools.partial(_numbered, leaves)
        return leaves


def _numbered(leaves: PyTree, numbers: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[np.divmod(numbers, x.shape[1])], leaves)


class RaggedWave(NamedTuple):
    """Whole clients on the host, whose batches have one shape. Only their real steps are read."""

    batches: RaggedBatches
    step_mask: np.ndarray
    clients: Participant


AnyWave = Wave | DenseWave | RaggedWave
