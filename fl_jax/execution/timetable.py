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

# Any value that can be hashed and sorted, and that stands for the sizes of a step's arrays.
StepShape = Any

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


class StepFormat(Protocol):
    def cost(self, shape: StepShape) -> float:
        """The time of a step, in any unit."""

    def arrays(self, shape: StepShape) -> PyTree:
        """A batch, as `jax.ShapeDtypeStruct`s. Only their shapes may vary."""


class Job(NamedTuple):
    """One client's round: for each step, its shape and whatever is needed to read its data."""

    client_id: int
    weight: float
    shapes: Sequence[StepShape]
    contents: Sequence[Any]


class Segment(NamedTuple):
    """Some successive steps of a chunk: clients side by side, of whom the first is the longest."""

    chunk: Sequence[Job]
    steps: range

    @property
    def shapes(self) -> Sequence[StepShape]:
        return self.chunk[0].shapes[self.steps.start : self.steps.stop]

    @property
    def contents(self) -> list[Any]:
        return [c for job in self.chunk for c in job.contents[self.steps.start : self.steps.stop]]


class Buckets(NamedTuple):
    """What one compiled program takes: shapes, a chunk's width, and the most cost on a device."""

    shapes: tuple[StepShape, ...]
    width: int
    room: float


class WavePlan(NamedTuple):
    """A wave before its data is read: the segments of each device."""

    buckets: Buckets
    segments: Sequence[Sequence[Segment]]

    def computed(self) -> list[StepShape]:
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

    def computed(self) -> list[StepShape]:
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
    """Plans clients on `devices`, given the `cost` of a step of each shape."""

    devices: int
    cost: Callable[[StepShape], float]
    sharing: Sharing | None = None

    def plan(self, jobs: Sequence[Job], buckets: Buckets) -> Iterator[AnyPlan]:
        """Waves that hold every step once. Above a width of 1, each job must keep to one shape."""
        segments = [
            Segment(chunk, range(len(chunk[0].shapes))) for chunk in _chunks(jobs, buckets.width)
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
        upcoming = (queue[0].chunk[0].shapes[queue[0].steps.start] for queue in queues if queue)
        if rare := [shape for shape in upcoming if shape not in buckets.shapes]:
            # A program of its own is quicker to compile than one with all the buckets.
            buckets = Buckets((rare[0],), buckets.width, room=self.cost(rare[0]))
        reaches = [self._reach(queue, buckets) for queue in queues]
        horizon = min((ends[-1] for ends, is_all in reaches if ends and not is_all), default=np.inf)
        counts = [bisect.bisect_right(ends, _SLACK * horizon) for ends, _ in reaches]
        assert any(counts), "a wave needs room for each of its shapes"
        return WavePlan(buckets, list(map(_take, queues, counts)))

    def _reach(self, queue: Iterable[Segment], buckets: Buckets) -> tuple[list[float], bool]:
        """When each of the steps that one wave could hold would end, and whether that is all."""
        ends: list[float] = []
        time = 0.0
        for chunk, steps in queue:
            for step in steps:
                shape = chunk[0].shapes[step]
                time += self.cost(shape)
                if shape not in buckets.shapes or time > buckets.room:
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
        costs = np.array([self.cost(shape) for shape in segment.shapes])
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


def buckets_for(sample: Sequence[Job], form: StepFormat, width: int, clients: float) -> Buckets:
    """For a device that expects that many `clients` in a round, like those of `sample`.

    A step is computed in its own shape whatever the buckets, so they may follow the data.
    """
    shapes = sorted({shape for job in sample for shape in job.shapes})
    largest = max(shapes, key=form.cost)
    times = [sum(map(form.cost, job.shapes)) for job in sample]
    steps = max(_LEAST_STEPS, _LEAST_BYTES // (width * byte_count(form.arrays(largest))))
    usual = _MARGIN * (max(times) + statistics.mean(times) * max(clients / width - 1, 0))
    room = max(min(usual, steps * form.cost(largest)), form.cost(largest))
    return Buckets(tuple(shapes), width, room)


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


def _chunks(jobs: Sequence[Job], width: int) -> Iterator[list[Job]]:
    """Clients of one shape, and of as like a length as can be."""
    by_shape = collections.defaultdict(list)
    for job in sorted(jobs, key=lambda job: -len(job.shapes)):
        by_shape[job.shapes[0]].append(job)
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
