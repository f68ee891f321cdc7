"""A round's clients as waves of packed speech."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fl_jax.data.jobs import Jobs, PackedBatch
from fl_jax.data.planner import Planner
from fl_jax.data.shapes import ShapeLadder, SpeechSteps
from fl_jax.errors import UsageError
from fl_jax.execution.assemble import assemble
from fl_jax.execution.placement import Placement
from fl_jax.execution.timetable import (
    AnyPlan,
    Buckets,
    Job,
    Sharing,
    Timetable,
    WavePlan,
    buckets_for,
)
from fl_jax.execution.wave import AnyWave
from fl_jax.speech.batch import NO_LABEL, Batch, Shape

# A shape that the sample lacks gets waves of its own, in which most devices are idle.
_LEAST_SAMPLED_CLIENTS, _LEAST_SAMPLED_STEPS, _MOST_STEPS_OF_SAMPLED = 256, 1024, 64
# So many are planned at a time: enough to even the devices out, and few enough to hold.
CLIENTS_PER_PLACE = 256
# In positions. Both this and a position's products grow with the weights, and on NVLink 1,000
# positions should take about as long as adding up a gradient. That is an estimate.
_EXCHANGE_COST = 1000.0


@dataclasses.dataclass
class WaveCounts:
    """Counts for one round.

    Attributes:
      computed_frames: With padding, and with the places that chunks leave empty.
      operations, useful_operations: In the matrix products: as computed, and as they would be if
        each utterance were computed alone, at its own length.
      work, time: The cost of the real steps on all devices, and how long the waves hold them.
      left_out: Utterances.
    """

    computed_frames: int = 0
    operations: float = 0.0
    useful_operations: float = 0.0
    work: float = 0.0
    time: float = 0.0
    left_out: int = 0

    def add(self, plan: AnyPlan, timetable: Timetable, form: SpeechSteps) -> None:
        work, time = timetable.work_and_time(plan)
        self.work, self.time = self.work + work, self.time + time
        for shape, count in collections.Counter(plan.computed()).items():
            self.computed_frames += (
                count * shape.rows * shape.positions * form.model.front_end.stride
            )
            self.operations += count * shape.rows * form.row_operations(shape.positions)


class SpeechCohorts:
    """Reads, packs and pads the audio of a round's clients, and of nobody else.

    Args:
      width: How many clients a device trains side by side, given their shape.
      devices: How many devices share a wave.
      clients_per_device: How many clients one of them expects in a round.
      one_by_one: As for `Jobs`.
      may_share: All the devices may take the steps of a long client together. That rounds its
        update differently, and whether it happens depends on the other clients.
      pooled_on: Each utterance of a wave goes to its device once, which copies it into the steps.
    """

    def __init__(
        self,
        planner: Planner,
        ladder: ShapeLadder,
        width: Callable[[Shape], int],
        *,
        devices: int,
        clients_per_device: float,
        one_by_one: bool,
        may_share: bool,
        pooled_on: Placement | None = None,
    ) -> None:
        self.planner, self.ladder, self._front_end = planner, ladder, ladder.model.front_end
        self._jobs = Jobs(planner, ladder, width, one_by_one)
        self._clients_per_device, self._pooled_on = clients_per_device, pooled_on
        first_steps = functools.partial(self._jobs.first_steps, devices=devices)
        # Every device pays a shared step's fixed cost in full.
        undivided = _EXCHANGE_COST + ladder.fixed_cost * (1 - 1 / devices)
        sharing = Sharing(first_steps, undivided) if may_share else None
        self.timetable = Timetable(devices, ladder.cost, sharing)
        # Of a fixed seed, so that runs which differ only in theirs compile the same programs.
        unseeded = Jobs(dataclasses.replace(planner, seed=0), ladder, width, one_by_one)
        sample = _sample(unseeded, planner)
        self.buckets = {
            width: self._buckets(jobs, width, share=len(jobs) / len(sample))
            for width, jobs in self._by_width(sample).items()
        }

    def waves(
        self, clients: np.ndarray, round_number: int, counts: WaveCounts
    ) -> Iterator[AnyWave]:
        """A wave's audio is read when the wave is asked for."""
        features: dict[int, np.ndarray] = {}
        for plan in self.plans(clients, round_number, counts):
            wanted = dict.fromkeys(index for batch in plan.contents() for index in batch.utterances)
            # A client who goes on from the wave before is not read again.
            features = {index: features[index] for index in wanted if index in features}
            unread = [index for index in wanted if index not in features]
            features |= self.planner.utterances.features(self._front_end, unread)
            yield self._assemble(plan, features)

    def plans(
        self, clients: np.ndarray, round_number: int, counts: WaveCounts
    ) -> Iterator[AnyPlan]:
        """The waves without their audio. There is at least one. Put the largest clients first."""
        devices = self.timetable.devices
        at_once = CLIENTS_PER_PLACE * devices * max(self.buckets)
        for first in range(0, len(clients), at_once):
            jobs = self._jobs_of(clients[first : first + at_once], round_number, counts)
            for width, alike in self._by_width(jobs).items():
                if width not in self.buckets:
                    self.buckets[width] = self._buckets(alike, width, share=0)
                for plan in self.timetable.plan(alike, self.buckets[width]):
                    counts.add(plan, self.timetable, self.ladder)
                    counts.useful_operations += self._useful_operations(plan)
                    yield plan
        if not counts.time:
            yield WavePlan(next(iter(self.buckets.values())), [[]] * devices)

    def _useful_operations(self, plan: AnyPlan) -> float:
        utterances = [index for batch in plan.contents() for index in batch.utterances]
        return sum(map(self.ladder.row_operations, self._jobs.positions[utterances].tolist()))

    def _jobs_of(self, clients: Iterable[int], number: int, counts: WaveCounts) -> Iterator[Job]:
        for client in clients:
            job, left_out = self._jobs.of(int(client), number)
            counts.left_out += left_out
            if job.steps:
                yield job

    def _by_width(self, jobs: Iterable[Job]) -> dict[int, list[Job]]:
        by_width = collections.defaultdict(list)
        for job in jobs:
            by_width[self._jobs.width(job)].append(job)
        return by_width

    def _buckets(self, sample: Sequence[Job], width: int, share: float) -> Buckets:
        return buckets_for(sample, self.ladder, width, share * self._clients_per_device)

    def _assemble(self, plan: AnyPlan, features: Mapping[int, np.ndarray]) -> AnyWave:
        stride, overhang = self._front_end.stride, self._front_end.overhang

        def fill(packed: PackedBatch, batch: Batch) -> None:
            batch.labels[...] = NO_LABEL
            for row, members in enumerate(packed.rows):
                indices = (packed.step[member] for member in members)
                content = [
                    (features[index], self._jobs.targets(index), member)
                    for index, member in zip(indices, members, strict=True)
                ]
                batch.fill((row,), content, stride, overhang)

        with ThreadPoolExecutor(self.timetable.devices) as threads:
            return assemble(plan, self.ladder, fill, threads.map, self._pooled_on)


def _sample(jobs: Jobs, planner: Planner) -> list[Job]:
    """Typical jobs, whose shapes are worth compiling together."""
    clients = np.random.default_rng(0).permutation(len(planner.clients)).tolist()
    sample: list[Job] = []
    steps = 0
    for round_number in itertools.count():
        for client in clients:
            job, _ = jobs.of(client, round_number, _MOST_STEPS_OF_SAMPLED)
            if job.steps:
                sample.append(job)
                steps += len(job.steps)
            if len(sample) >= _LEAST_SAMPLED_CLIENTS and steps >= _LEAST_SAMPLED_STEPS:
                return sample
        if not sample and (round_number + 1) * len(clients) >= _LEAST_SAMPLED_CLIENTS:
            break
    raise UsageError(
        "No training utterance is usable: each is longer than limits.seconds, or has more "
        "tokens than limits.tokens or than its audio has room for."
    )
