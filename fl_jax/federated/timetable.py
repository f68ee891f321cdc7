"""Decides which device takes which client's steps, and in which wave. It reads no data.

Each device gets a queue of clients, and the queues cost about the same. A wave is the next stretch
of every queue, cut where all have done equal work, in the middle of a client if need be.
"""

import bisect
import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# Any value that can be hashed and sorted, and that stands for the sizes of a step's arrays.
StepShape = Any

STEPS_IN_SHARED_WAVE = 8
# Sharing costs compilations of its own, so it has to save this much of a round.
_LEAST_GAIN_FROM_SHARING = 0.03
# A device that stops early idles alone, but one that stops late keeps all the others waiting.
_SLACK = 1.01


class Job(NamedTuple):
    """One client's round: for each step, its shape and whatever is needed to read its data."""

    client_id: int
    weight: float
    shapes: Sequence[StepShape]
    contents: Sequence[Any]


class Stint(NamedTuple):
    """Some successive steps of a chunk: clients side by side, of whom the first is the longest."""

    chunk: Sequence[Job]
    steps: range

    @property
    def shapes(self) -> Sequence[StepShape]:
        return self.chunk[0].shapes[self.steps.start : self.steps.stop]

    @property
    def contents(self) -> list[Any]:
        return [c for job in self.chunk for c in job.contents[self.steps.start : self.steps.stop]]


class Menu(NamedTuple):
    """What one compiled program takes: its shapes, a chunk's width, and a device's most cost."""

    shapes: tuple[StepShape, ...]
    width: int
    room: float


class Booking(NamedTuple):
    """A wave before its data is read: the stints of each device."""

    menu: Menu
    stints: Sequence[Sequence[Stint]]

    def computed(self) -> list[StepShape]:
        """The shape of each batch that is computed, also in a chunk's empty places."""
        return [
            s for stint in itertools.chain(*self.stints) for s in stint.shapes
        ] * self.menu.width

    def contents(self) -> list[Any]:
        return [content for stint in itertools.chain(*self.stints) for content in stint.contents]


class SharedBooking(NamedTuple):
    """Steps of one client, in one shape, whose rows are divided among all the devices.

    Attributes:
      heir: After the client's last shared steps, the device that takes it on.
    """

    stint: Stint
    heir: int | None

    def computed(self) -> list[StepShape]:
        return list(self.stint.shapes)

    def contents(self) -> list[Any]:
        return self.stint.contents


AnyBooking = Booking | SharedBooking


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
    """Books clients on `devices`, given the `cost` of a step of each shape."""

    devices: int
    cost: Callable[[StepShape], float]
    sharing: Sharing | None = None

    def book(self, jobs: Sequence[Job], menu: Menu) -> Iterator[AnyBooking]:
        """Waves that hold every step once. Above a width of 1, each job must keep to one shape."""
        stints = [Stint(chunk, range(len(chunk[0].shapes))) for chunk in _chunks(jobs, menu.width)]
        stints.sort(key=self.time, reverse=True)
        shared_steps = self._shared_steps(stints) if menu.width == 1 else []
        for device, count in enumerate(shared_steps):
            yield from self._shared_bookings(stints[device].chunk[0], count, heir=device)
            stints[device] = stints[device]._replace(steps=stints[device].steps[count:])
        hands = deal([self.time(stint) for stint in stints], self.devices)
        # An heir holds its client's state, and must go on with that client before any other.
        assert all(hands[heir][0] == heir for heir in range(len(shared_steps)))
        queues = [collections.deque(stints[index] for index in hand) for hand in hands]
        while any(queues):
            yield self._next_wave(queues, menu)

    def time(self, stint: Stint) -> float:
        return sum(map(self.cost, stint.shapes))

    def work_and_time(self, booking: AnyBooking) -> tuple[float, float]:
        """A wave's real steps, summed over the devices, and how long it holds them all."""
        if isinstance(booking, SharedBooking):
            return self.time(booking.stint), self.time(booking.stint) / self.devices
        work = sum(
            self.time(Stint([job], stint.steps))
            for stint in itertools.chain(*booking.stints)
            for job in stint.chunk
        )
        return work / booking.menu.width, max(sum(map(self.time, own)) for own in booking.stints)

    def _next_wave(self, queues: list[collections.deque[Stint]], menu: Menu) -> Booking:
        upcoming = (queue[0].chunk[0].shapes[queue[0].steps.start] for queue in queues if queue)
        if rare := [shape for shape in upcoming if shape not in menu.shapes]:
            # A program of its own is quicker to compile than the whole menu again.
            menu = Menu((rare[0],), menu.width, room=self.cost(rare[0]))
        reaches = [self._reach(queue, menu) for queue in queues]
        horizon = min((ends[-1] for ends, is_all in reaches if ends and not is_all), default=np.inf)
        counts = [bisect.bisect_right(ends, _SLACK * horizon) for ends, _ in reaches]
        assert any(counts), "a menu needs room for each of its shapes"
        return Booking(menu, list(map(_take, queues, counts)))

    def _reach(self, queue: Iterable[Stint], menu: Menu) -> tuple[list[float], bool]:
        """When each of the steps that one wave could hold would end, and whether that is all."""
        ends: list[float] = []
        time = 0.0
        for chunk, steps in queue:
            for step in steps:
                shape = chunk[0].shapes[step]
                time += self.cost(shape)
                if shape not in menu.shapes or time > menu.room:
                    return ends, False
                ends.append(time)
        return ends, True

    def _shared_steps(self, longest_first: Sequence[Stint]) -> list[int]:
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
            cuts = [self._cut(stint, level, self.sharing) for stint in longest_first[:count]]
            round_time = sum(cut.shared for cut in cuts) + max(level, *(cut.left for cut in cuts))
            if round_time < quickest:
                quickest, best = round_time, [cut.steps for cut in cuts]
        return best

    def _cut(self, stint: Stint, level: float, sharing: Sharing) -> "_Cut":
        """Leaves at most `level`, but always a last step, after which one device clips."""
        costs = np.array([self.cost(shape) for shape in stint.shapes])
        from_end = np.cumsum(costs[::-1])
        left = max(int(np.searchsorted(from_end, level, side="right")), 1)
        shape = sharing.first_steps(stint.chunk[0], 1).shapes[0]
        speed_up = costs[0] / (self.cost(shape) / self.devices + sharing.exchange_cost)
        return _Cut(len(costs) - left, costs[:-left].sum() / speed_up, from_end[left - 1])

    def _shared_bookings(self, job: Job, count: int, heir: int) -> Iterator[SharedBooking]:
        assert self.sharing is not None
        job = self.sharing.first_steps(job, count)
        for _, alike in itertools.groupby(range(count), key=job.shapes.__getitem__):
            run = list(alike)
            for first in run[::STEPS_IN_SHARED_WAVE]:
                steps = range(first, min(first + STEPS_IN_SHARED_WAVE, run[-1] + 1))
                yield SharedBooking(Stint([job], steps), heir if steps.stop == count else None)


class _Cut(NamedTuple):
    """A client's steps to share, the time that they take, and that of its other steps."""

    steps: int
    shared: float
    left: float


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


def _take(queue: collections.deque[Stint], count: int) -> list[Stint]:
    """Removes that many steps from the front of a queue."""
    taken = []
    while count:
        chunk, steps = queue.popleft()
        taken.append(Stint(chunk, steps[:count]))
        if rest := steps[count:]:
            queue.appendleft(Stint(chunk, rest))
        count -= len(taken[-1].steps)
    return taken
