"""Decides which device takes which client's steps, and in which wave. It reads no data.

Each device gets a queue of clients, and the queues cost about the same. A wave is the next stretch
of every queue, cut where all have done equal work, in the middle of a client if need be.
"""

import dataclasses
import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.execution.turns import (
    BatchShape,
    ChunkKind,
    Chunks,
    Jobs,
    Turns,
    chunks_and_turns,
)
from fl_jax.trees.axes import take
from fl_jax.trees.layers import byte_count

# A device that stops early idles alone, but one that stops late keeps all the others waiting.
_SLACK = 1.01
# A wave's end can leave a device idle for a step, so it has room for many of the largest.
LEAST_STEPS = 16
# Of a wave's batches on one device. Several waves are there at a time.
LEAST_BYTES, _MOST_BYTES = 8 * 2**20, 256 * 2**20
# So that a cohort that is somewhat larger than usual still takes one wave.
_MARGIN = 1.25


class BatchFormat(Protocol):
    def cost(self, shape: BatchShape) -> float:
        """The time of a batch, in any unit."""

    def arrays(self, shape: BatchShape) -> PyTree:
        """A batch, as `jax.ShapeDtypeStruct`s. Only their shapes may vary."""


class Buckets(NamedTuple):
    """What one compiled program takes.

    Attributes:
      room: The most cost on a device.
      accumulates: A step may have several turns.
    """

    kind: ChunkKind
    shapes: tuple[BatchShape, ...]
    room: float
    accumulates: bool

    def with_shapes_of(self, jobs: Jobs) -> Self:
        """Adds them where lanes are shared, since one step may then need them all.

        Elsewhere nothing changes, and a rare shape gets waves of its own.
        """
        shapes = tuple(sorted({*self.shapes, *jobs.shapes}))
        return self._replace(shapes=shapes) if self.kind.lanes else self


class WaveOutline(NamedTuple):
    """A wave before its data is read: the turns of each device."""

    jobs: Jobs
    buckets: Buckets
    chunks: Chunks
    turns: Sequence[Turns]

    def computed(self) -> dict[BatchShape, int]:
        """How many batches of each shape are computed, also in empty lanes."""
        return _counted(self.jobs, np.concatenate([own.shape for own in self.turns]))


@dataclasses.dataclass(frozen=True)
class Timetable:
    """Schedules clients on `devices`, given the `cost` of a batch of each shape."""

    devices: int
    cost: Callable[[BatchShape], float]

    def outlines(self, jobs: Jobs, buckets: Buckets) -> Iterator[WaveOutline]:
        """Waves that hold every step once."""
        chunks, turns = chunks_and_turns(jobs)
        costs, counts = self._turn_costs(jobs), ragged.run_lengths(turns.chunk)
        times = ragged.sums(costs[turns.shape], counts)
        order = np.argsort(-times, kind="stable")
        firsts, counts, times = take((ragged.starts(counts), counts, times), order)

        def turns_of(chosen: Sequence[int]) -> Turns:
            return take(turns, ragged.ranges(firsts[chosen], counts[chosen]))

        queues = [
            _Queue(jobs, turns_of(hand), costs) for hand in deal(times.tolist(), self.devices)
        ]
        while any(queues):
            yield _next_wave(jobs, chunks, queues, buckets)

    def work_and_time(self, outline: WaveOutline) -> tuple[float, float]:
        """A wave's real steps, summed over the devices, and how long it holds them all."""
        jobs, batch_costs = outline.jobs, outline.jobs.by_shape(self.cost)[outline.jobs.shape]
        work = sum(batch_costs[own.batches].sum() for own in outline.turns) / jobs.kind.width
        costs = self._turn_costs(jobs)
        return float(work), float(max(costs[own.shape].sum() for own in outline.turns))

    def _turn_costs(self, jobs: Jobs) -> np.ndarray:
        return jobs.by_shape(lambda shape: turn_cost(self.cost, jobs.kind, shape))


class _Queue:
    """The turns that a device has yet to take. A wave takes whole steps from its front."""

    def __init__(self, jobs: Jobs, turns: Turns, costs: np.ndarray) -> None:
        self._jobs, self._turns, self._in_steps = jobs, turns, turns.in_steps()
        self._times = ragged.sums(costs[turns.shape], self._in_steps)
        self._least_time = self._times.min(initial=np.inf)

    def __len__(self) -> int:
        return len(self._times)

    def reach(self, buckets: Buckets) -> np.ndarray:
        """When each of the steps that one wave could hold would end."""
        ends = np.cumsum(self._times[: int(buckets.room / self._least_time) + 1])
        in_steps = self._in_steps[: len(ends)]
        shapes = self._turns.shape[: in_steps.sum()]
        is_foreign = ~self._jobs.by_shape(buckets.shapes.__contains__)[shapes]
        is_barred = ragged.maxima(is_foreign, in_steps) | (ends > buckets.room)
        is_barred |= (in_steps > 1) & (not buckets.accumulates)
        return ends[: np.append(is_barred, True).argmax()]

    def buckets_of_its_own(self, usual: Buckets) -> Buckets:
        """For a next step that the usual ones cannot hold."""
        shapes = [self._jobs.shapes[number] for number in self._turns.shape[: self._in_steps[0]]]
        room = usual.room
        while room < self._times[0]:
            room *= 2
        if len(shapes) == 1 and not usual.kind.lanes:  # One is quicker to compile than all.
            return Buckets(usual.kind, tuple(shapes), room, accumulates=False)
        # With the usual shapes too, or each mixture of them would need another program.
        return Buckets(usual.kind, tuple(sorted({*usual.shapes, *shapes})), room, accumulates=True)

    def take(self, steps: int) -> Turns:
        count = self._in_steps[:steps].sum()
        taken, self._turns = take(self._turns, slice(count)), take(self._turns, slice(count, None))
        self._in_steps, self._times = self._in_steps[steps:], self._times[steps:]
        return taken


def turn_cost(cost: Callable[[BatchShape], float], kind: ChunkKind, shape: BatchShape) -> float:
    """That of a turn, for each client of its chunk."""
    return cost(shape) * (kind.lanes_for(shape) / kind.width)


def buckets_for(
    sample: Sequence[Jobs],
    form: BatchFormat,
    clients: float,
    expected: Collection[BatchShape] = (),
    are_long: bool = False,
) -> Buckets:
    """For a device that expects that many `clients` in a round, like those of `sample`.

    A step is computed in its own shape whatever the buckets, so they may follow the data.

    Args:
      expected: Shapes to have even if the sample lacks them.
      are_long: Waves are as long as memory allows, which suits an accelerator: a client who goes
        on in the next one costs it some passes over the weights.
    """
    kind, shapes = sample[0].kind, sorted({*expected, *(x for jobs in sample for x in jobs.shapes)})
    costs = np.concatenate([jobs.by_shape(form.cost)[jobs.shape] for jobs in sample])
    in_steps = np.concatenate([jobs.in_steps() for jobs in sample])
    in_jobs = np.concatenate([ragged.run_lengths(jobs.client) for jobs in sample])
    dearest, times = ragged.sums(costs, in_steps).max(), ragged.sums(costs, in_jobs)
    # Each shape can leave one more turn of a step, or one more chunk, that is not full.
    chunks = clients / kind.width + (len(shapes) if kind.width > 1 and not kind.lanes else 0)
    if kind.lanes:
        unfilled = sum(turn_cost(form.cost, kind, shape) for shape in shapes)
        dearest, times = dearest + unfilled, times + unfilled * len(in_steps) / len(in_jobs)
    usual = _MARGIN * (times.max() + times.mean() * max(chunks - 1, 0))
    largest = max(shapes, key=form.cost)
    cost_of_byte = form.cost(largest) / (kind.width * byte_count(form.arrays(largest)))
    most = cost_of_byte * _MOST_BYTES
    least = most if are_long else cost_of_byte * LEAST_BYTES
    room = max(min(usual, max(least, LEAST_STEPS * dearest), most), dearest)
    return Buckets(kind, tuple(shapes), float(room), bool(kind.lanes or in_steps.max() > 1))


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Indices into `costs`, each in turn given to the hand that holds least. Put the dearest first.

    >>> deal([5, 4, 2, 2, 1], hands=2)
    [[0, 3], [1, 2, 4]]
    """
    loads, dealt = [(0.0, hand) for hand in range(hands)], [list[int]() for _ in range(hands)]
    for index, cost in enumerate(costs):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + cost, hand))
        dealt[hand].append(index)
    return dealt


def _next_wave(
    jobs: Jobs, chunks: Chunks, queues: Sequence[_Queue], buckets: Buckets
) -> WaveOutline:
    reaches = [queue.reach(buckets) for queue in queues]
    if stuck := [x for x, ends in zip(queues, reaches, strict=True) if x and not len(ends)]:
        buckets = stuck[0].buckets_of_its_own(buckets)
        reaches = [queue.reach(buckets) for queue in queues]
    cut_short = (x[-1] for x, queue in zip(reaches, queues, strict=True) if 0 < len(x) < len(queue))
    horizon = _SLACK * min(cut_short, default=np.inf)
    counts = [int(np.searchsorted(ends, horizon, side="right")) for ends in reaches]
    assert any(counts), "a wave needs room for each of its shapes"
    return WaveOutline(jobs, buckets, chunks, list(map(_Queue.take, queues, counts)))


def _counted(jobs: Jobs, turn_shapes: np.ndarray) -> dict[BatchShape, int]:
    numbers, counts = np.unique(turn_shapes, return_counts=True)
    shapes = (jobs.shapes[number] for number in numbers)
    return {x: int(n) * jobs.kind.lanes_for(x) for x, n in zip(shapes, counts, strict=True)}
