"""Decides which device takes which client's steps, and in which wave. It reads no data.

Each device gets a queue of clients, and the queues cost about the same. A wave is the next stretch
of every queue, cut where all have done equal work, in the middle of a client if need be.
"""

import bisect
import collections
import dataclasses
import heapq
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import PyTree

from fl_jax.trees.layers import byte_count

# Any value that can be hashed and sorted, and that stands for the sizes of a batch's arrays.
BatchShape = Any

STEPS_IN_SHARED_WAVE = 8
# Sharing costs compilations of its own, so it has to save this much of a round.
_LEAST_GAIN_FROM_SHARING = 0.03
# A device that stops early idles alone, but one that stops late keeps all the others waiting.
_SLACK = 1.01
# A wave's end can leave a device idle for a step, so it has room for many of the largest.
_LEAST_STEPS = 16
_LEAST_BYTES = 8 * 2**20
# So that a cohort that is somewhat larger than usual still takes one wave.
_MARGIN = 1.25


class BatchFormat(Protocol):
    def cost(self, shape: BatchShape) -> float:
        """The time of a batch, in any unit."""

    def arrays(self, shape: BatchShape) -> PyTree:
        """A batch, as `jax.ShapeDtypeStruct`s. Only their shapes may vary."""


class MicroBatch(NamedTuple):
    """All of a step's examples, or some of them.

    Attributes:
      content: Whatever is needed to read its data.
      share: Of the step's examples.
    """

    shape: BatchShape
    content: Any
    share: float = 1.0


# Its micro-batches are computed in turn, and their gradients added.
Step = Sequence[MicroBatch]


class Job(NamedTuple):
    """One client's round."""

    client_id: int
    weight: float
    steps: Sequence[Step]

    @property
    def shapes(self) -> list[BatchShape]:
        return _shapes(self.steps)


class Segment(NamedTuple):
    """Some successive steps of a chunk: clients side by side, of whom the first is the longest."""

    chunk: Sequence[Job]
    steps: range

    @property
    def shapes(self) -> list[BatchShape]:
        return _shapes(self.chunk[0].steps[self.steps.start : self.steps.stop])

    @property
    def contents(self) -> list[Any]:
        steps = (s for job in self.chunk for s in job.steps[self.steps.start : self.steps.stop])
        return [batch.content for step in steps for batch in step]


class Buckets(NamedTuple):
    """What one compiled program takes.

    Attributes:
      width: Of a chunk.
      room: The most cost on a device.
      accumulates: A step may have several micro-batches.
    """

    shapes: tuple[BatchShape, ...]
    width: int
    room: float
    accumulates: bool

    def hold(self, step: Step, cost: float) -> bool:
        has_shapes = all(batch.shape in self.shapes for batch in step)
        return has_shapes and cost <= self.room and (self.accumulates or len(step) == 1)


class WavePlan(NamedTuple):
    """A wave before its data is read: the segments of each device."""

    buckets: Buckets
    segments: Sequence[Sequence[Segment]]

    def computed(self) -> list[BatchShape]:
        """The shape of each batch that is computed, also in a chunk's empty places."""
        return [
            s for segment in itertools.chain(*self.segments) for s in segment.shapes
        ] * self.buckets.width

    def contents(self) -> list[Any]:
        return [
            content for segment in itertools.chain(*self.segments) for content in segment.contents
        ]


class SharedPlan(NamedTuple):
    """Steps of one client, in one shape, whose rows are divided among all the devices.

    Attributes:
      owner: After the client's last shared steps, the device that takes it on.
    """

    segment: Segment
    owner: int | None

    def computed(self) -> list[BatchShape]:
        return list(self.segment.shapes)

    def contents(self) -> list[Any]:
        return self.segment.contents


AnyPlan = WavePlan | SharedPlan


class Sharing(NamedTuple):
    """How all the devices can take one client's step together.

    Attributes:
      first_steps: (a job, a count) -> those steps, in shapes whose rows divide among the devices.
      exchange_cost: What adding up their gradients adds to a step.
    """

    first_steps: Callable[[Job, int], Job]
    exchange_cost: float


@dataclasses.dataclass(frozen=True)
class Timetable:
    """Plans clients on `devices`, given the `cost` of a batch of each shape."""

    devices: int
    cost: Callable[[BatchShape], float]
    sharing: Sharing | None = None

    def plan(self, jobs: Sequence[Job], buckets: Buckets) -> Iterator[AnyPlan]:
        """Waves that hold every step once. Above a width of 1, a job's steps must all be alike."""
        segments = [
            Segment(chunk, range(len(chunk[0].steps))) for chunk in _chunks(jobs, buckets.width)
        ]
        segments.sort(key=self.time, reverse=True)
        shared_steps = self._shared_steps(segments) if buckets.width == 1 else []
        for device, count in enumerate(shared_steps):
            yield from self._shared_plans(segments[device].chunk[0], count, owner=device)
            segments[device] = segments[device]._replace(steps=segments[device].steps[count:])
        hands = deal([self.time(segment) for segment in segments], self.devices)
        # The owner of a shared client holds its state, and must go on with it before any other.
        assert all(hands[owner][0] == owner for owner in range(len(shared_steps)))
        queues = [collections.deque(segments[index] for index in hand) for hand in hands]
        while any(queues):
            yield self._next_wave(queues, buckets)

    def time(self, segment: Segment) -> float:
        return sum(map(self.cost, segment.shapes))

    def _step_time(self, step: Step) -> float:
        return sum(self.cost(batch.shape) for batch in step)

    def work_and_time(self, plan: AnyPlan) -> tuple[float, float]:
        """A wave's real steps, summed over the devices, and how long it holds them all."""
        if isinstance(plan, SharedPlan):
            return self.time(plan.segment), self.time(plan.segment) / self.devices
        work = sum(
            self.time(Segment([job], segment.steps))
            for segment in itertools.chain(*plan.segments)
            for job in segment.chunk
        )
        return work / plan.buckets.width, max(sum(map(self.time, own)) for own in plan.segments)

    def _next_wave(self, queues: list[collections.deque[Segment]], buckets: Buckets) -> WavePlan:
        upcoming = (queue[0].chunk[0].steps[queue[0].steps.start] for queue in queues if queue)
        if rare := [step for step in upcoming if not buckets.hold(step, self._step_time(step))]:
            buckets = self._buckets_of_its_own(rare[0], buckets)
        reaches = [self._reach(queue, buckets) for queue in queues]
        horizon = min((ends[-1] for ends, is_all in reaches if ends and not is_all), default=np.inf)
        counts = [bisect.bisect_right(ends, _SLACK * horizon) for ends, _ in reaches]
        assert any(counts), "a wave needs room for each of its shapes"
        return WavePlan(buckets, list(map(_take, queues, counts)))

    def _buckets_of_its_own(self, step: Step, usual: Buckets) -> Buckets:
        """For a step that the usual ones cannot hold."""
        if len(step) == 1:  # One shape is quicker to compile than all of them.
            return Buckets((step[0].shape,), usual.width, self._step_time(step), accumulates=False)
        # With the usual shapes too, or each mixture of them would need another program.
        shapes, room = tuple(sorted({*usual.shapes, *_shapes([step])})), usual.room
        while room < self._step_time(step):
            room *= 2
        return Buckets(shapes, usual.width, room, accumulates=True)

    def _reach(self, queue: Iterable[Segment], buckets: Buckets) -> tuple[list[float], bool]:
        """When each of the steps that one wave could hold would end, and whether that is all."""
        ends: list[float] = []
        time = 0.0
        for chunk, steps in queue:
            for number in steps:
                time += self._step_time(step := chunk[0].steps[number])
                if not buckets.hold(step, time):
                    return ends, False
                ends.append(time)
        return ends, True

    def _shared_steps(self, longest_first: Sequence[Segment]) -> list[int]:
        """How many steps of each of the longest clients to share, for the shortest round."""
        if self.sharing is None or not longest_first:
            return []
        times = [*map(self.time, longest_first), 0.0]
        quickest = (1 - _LEAST_GAIN_FROM_SHARING) * max(times[0], sum(times) / self.devices)
        best: list[int] = []
        for count in range(1, min(self.devices, len(times))):
            # The `count` longest are cut down to what the other devices will take anyway.
            level = max(times[count], sum(times[count:]) / (self.devices - count))
            if times[count - 1] < level:
                break
            cuts = [self._cut(segment, level, self.sharing) for segment in longest_first[:count]]
            round_time = sum(cut.shared for cut in cuts) + max(level, *(cut.left for cut in cuts))
            if round_time < quickest:
                quickest, best = round_time, [cut.steps for cut in cuts]
        return best

    def _cut(self, segment: Segment, level: float, sharing: Sharing) -> "_Cut":
        """Leaves at most `level`, but always a last step, after which one device clips."""
        costs = np.array(list(map(self._step_time, segment.chunk[0].steps)))
        from_end = np.cumsum(costs[::-1])
        left = max(int(np.searchsorted(from_end, level, side="right")), 1)
        shape = sharing.first_steps(segment.chunk[0], 1).shapes[0]
        speed_up = costs[0] / (self.cost(shape) / self.devices + sharing.exchange_cost)
        return _Cut(len(costs) - left, costs[:-left].sum() / speed_up, from_end[left - 1])

    def _shared_plans(self, job: Job, count: int, owner: int) -> Iterator[SharedPlan]:
        assert self.sharing is not None
        job = self.sharing.first_steps(job, count)
        for _, alike in itertools.groupby(range(count), key=job.shapes.__getitem__):
            run = list(alike)
            for first in run[::STEPS_IN_SHARED_WAVE]:
                steps = range(first, min(first + STEPS_IN_SHARED_WAVE, run[-1] + 1))
                yield SharedPlan(Segment([job], steps), owner if steps.stop == count else None)


class _Cut(NamedTuple):
    """A client's steps to share, the time that they take, and that of its other steps."""

    steps: int
    shared: float
    left: float


def buckets_for(sample: Sequence[Job], form: BatchFormat, width: int, clients: float) -> Buckets:
    """For a device that expects that many `clients` in a round, like those of `sample`.

    A step is computed in its own shape whatever the buckets, so they may follow the data.
    """
    shapes = sorted({shape for job in sample for shape in job.shapes})
    largest = max(shapes, key=form.cost)
    times = [sum(map(form.cost, job.shapes)) for job in sample]
    steps = [step for job in sample for step in job.steps]
    dearest = max(sum(form.cost(batch.shape) for batch in step) for step in steps)
    enough = _LEAST_BYTES // (width * byte_count(form.arrays(largest))) * form.cost(largest)
    usual = _MARGIN * (max(times) + statistics.mean(times) * max(clients / width - 1, 0))
    room = min(usual, max(enough, _LEAST_STEPS * dearest))
    return Buckets(tuple(shapes), width, room, accumulates=any(len(step) > 1 for step in steps))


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


def _shapes(steps: Iterable[Step]) -> list[BatchShape]:
    return [batch.shape for step in steps for batch in step]


def _chunks(jobs: Sequence[Job], width: int) -> Iterator[list[Job]]:
    """Clients of one shape, and of as like a length as can be."""
    by_shape = collections.defaultdict(list)
    for job in sorted(jobs, key=lambda job: -len(job.steps)):
        by_shape[job.steps[0][0].shape].append(job)
    for alike in by_shape.values():
        yield from (alike[first : first + width] for first in range(0, len(alike), width))


def _take(queue: collections.deque[Segment], count: int) -> list[Segment]:
    """Removes that many steps from the front of a queue."""
    taken = []
    while count:
        chunk, steps = queue.popleft()
        taken.append(Segment(chunk, steps[:count]))
        if rest := steps[count:]:
            queue.appendleft(Segment(chunk, rest))
        count -= len(taken[-1].steps)
    return taken
