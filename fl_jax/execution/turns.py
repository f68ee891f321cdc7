"""Puts clients into chunks, and their batches into the turns in which a device computes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fl_jax import ragged

# Any value that can be hashed and sorted, and that stands for the sizes of a batch's arrays.
BatchShape = Any

NOBODY = -1


class ChunkKind(NamedTuple):
    """How clients train side by side.

    Attributes:
      lanes: From a shape to how many micro-batches of it are computed at once, whoever's they are.
        Without it, each client has one lane. Above a width of 1, it must then have one shape in all
        its steps, and no micro-batches.
    """

    width: int
    lanes: Callable[[BatchShape], int] | None = None

    def lanes_for(self, shape: BatchShape) -> int:
        return self.lanes(shape) if self.lanes else self.width


class Jobs(NamedTuple):
    """Some clients' batches, one client after another. Each array has an entry for each batch.

    Attributes:
      contents: Whatever is needed to read the batches' data.
      client, weight: Its client's id and weight.
      step: A label that the micro-batches of a step share. Their gradients are added. Most steps
        are one batch.
      shape: An index into `shapes`.
      share: Of its step's examples.
    """

    kind: ChunkKind
    shapes: tuple[BatchShape, ...]
    contents: Any
    client: np.ndarray
    weight: np.ndarray
    step: np.ndarray
    shape: np.ndarray
    share: np.ndarray

    def by_shape(self, function: Callable[[BatchShape], Any]) -> np.ndarray:
        """`function` of each of `shapes`."""
        return np.array(list(map(function, self.shapes)))

    def in_steps(self) -> np.ndarray:
        """How many batches each successive step has."""
        return ragged.run_lengths(self.client, self.step)


class Chunks(NamedTuple):
    """[chunks, width] of each client's id, weight and number of steps. The first is the longest."""

    client: np.ndarray
    weight: np.ndarray
    steps: np.ndarray


class Turns(NamedTuple):
    """In a turn, a device computes batches of one shape side by side, for one step of one chunk.

    Attributes:
      chunk, step, shape: [turns]: an index into the chunks, the step's number, and an index into
        the jobs' shapes.
      batch, place: [turns, lanes]: an index into the jobs, and its client's place in the chunk.
        Both are NOBODY in an empty lane.
    """

    chunk: np.ndarray
    step: np.ndarray
    shape: np.ndarray
    batch: np.ndarray
    place: np.ndarray

    @property
    def batches(self) -> np.ndarray:
        return self.batch[self.batch != NOBODY]

    def in_steps(self) -> np.ndarray:
        """How many turns each successive step has."""
        return ragged.run_lengths(self.chunk, self.step)


def chunks_and_turns(jobs: Jobs) -> tuple[Chunks, Turns]:
    """The turns are in the order of their chunks and steps."""
    counts, in_steps = ragged.run_lengths(jobs.client), jobs.in_steps()
    firsts = ragged.starts(counts)
    steps = ragged.run_lengths(jobs.client[ragged.starts(in_steps)])
    # Clients of as like a length as can be, and of one shape if each has its own lane.
    group = np.zeros_like(steps) if jobs.kind.lanes else jobs.shape[firsts]
    order = np.lexsort((-steps, group))
    chunk, place = np.empty((2, len(order)), int)
    chunk[order], place[order] = _in_parts(ragged.run_lengths(group[order]), jobs.kind.width)

    def table(of_clients: np.ndarray) -> np.ndarray:
        whole = np.zeros((chunk.max() + 1, jobs.kind.width), of_clients.dtype)
        whole[chunk, place] = of_clients
        return whole

    chunks = Chunks(table(jobs.client[firsts]), table(jobs.weight[firsts]), table(steps))
    step = np.repeat(ragged.ranges(0, steps), in_steps)
    return chunks, _turns(jobs, np.repeat(chunk, counts), step, np.repeat(place, counts))


def _turns(jobs: Jobs, chunk: np.ndarray, step: np.ndarray, place: np.ndarray) -> Turns:
    """From each batch's chunk, step and place. A client's batches of a shape keep their order."""
    order = np.lexsort((place, jobs.shape, step, chunk))
    chunk, step, shape = chunk[order], step[order], jobs.shape[order]
    lanes = jobs.by_shape(jobs.kind.lanes_for)
    turn, lane = _in_parts(ragged.run_lengths(chunk, step, shape), lanes[shape])
    batches, places = np.full((2, turn[-1] + 1, lanes.max()), NOBODY)
    batches[turn, lane], places[turn, lane] = order, place[order]
    return Turns(chunk[lane == 0], step[lane == 0], shape[lane == 0], batches, places)


def _in_parts(counts: np.ndarray, size: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each group into parts of that size. Gives each member's part, and its place there."""
    place = ragged.ranges(0, counts) % size
    return np.cumsum(place == 0) - 1, place
