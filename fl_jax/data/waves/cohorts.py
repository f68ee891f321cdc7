"""A round's clients as waves of packed speech."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fl_jax import ragged
from fl_jax.data.targets import Targets
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.jobs import Chunking, JobMaker
from fl_jax.data.waves.packing import Shapes
from fl_jax.data.waves.shapes import ShapeLadder
from fl_jax.data.waves.usage import Usage
from fl_jax.data.waves.wave_features import KeptOnDevices, Reader, Wanted, WaveFeatures
from fl_jax.errors import UsageError
from fl_jax.execution.assemble import Placed, assemble, blank_wave
from fl_jax.execution.placement import Placement
from fl_jax.execution.pool import MOST_FRAMES
from fl_jax.execution.timetable import Buckets, Timetable, WaveOutline, buckets_for
from fl_jax.execution.turns import ChunkKind, Jobs
from fl_jax.execution.wave import Wave
from fl_jax.speech.batch import NO_LABEL, SEPARATOR, Batch, Shape
from fl_jax.trees.axes import take

# A shape that the sample lacks gets waves of its own, in which most devices are idle.
_LEAST_SAMPLED_CLIENTS, _LEAST_SAMPLED_STEPS = 256, 1024
# If fewer of the drawn clients than this have a usable step, drawing on would take too long.
_LEAST_USABLE_SHARE = 1 / 16
# So many are planned at a time: enough to even the devices out, and few enough to hold.
_CLIENTS_PER_PLACE, _MOST_CLIENTS_AT_ONCE = 256, 2**16


@dataclasses.dataclass
class WaveCounts:
    """Counts for one round.

    Attributes:
      utterances, frames: Of the speech that is trained on, each time that it is.
      computed_frames: With padding, and with the places that chunks leave empty.
      operations, useful_operations: In the matrix products: as computed, and as they would be if
        each utterance were computed alone, at its own length.
      work, time: The cost of the real steps on all devices, and how long the waves hold them.
      left_out: Utterances.
    """

    utterances: int = 0
    frames: int = 0
    computed_frames: int = 0
    operations: float = 0.0
    useful_operations: float = 0.0
    work: float = 0.0
    time: float = 0.0
    left_out: int = 0

    def add(self, plan: WaveOutline, timetable: Timetable, form: ShapeLadder) -> None:
        work, time = timetable.work_and_time(plan)
        self.work, self.time = self.work + work, self.time + time
        for shape, count in plan.computed().items():
            rows = count * shape.rows
            self.computed_frames += rows * shape.positions * form.model.front_end.stride
            self.operations += rows * form.row_operations(shape.positions, shape.labels)

    def usage(self, devices: int, frames_per_second: float) -> Usage:
        seconds = (self.frames / frames_per_second, self.computed_frames / frames_per_second)
        operations = (self.useful_operations, self.operations)
        return Usage(*seconds, *operations, self.work, devices * self.time)


class SpeechCohorts:
    """Plans, reads and pads the speech of a round's clients.

    Args:
      devices: How many devices share a wave.
      clients_per_device: How many clients one of them expects in a round.
      pooled_on: These devices copy each utterance into its steps. By default the host does.
      room_on_device: If all the clients' features fit in so many bytes, those devices keep them
        from the second round on.
    """

    def __init__(
        self,
        batcher: Batcher,
        ladder: ShapeLadder,
        chunking: Chunking,
        *,
        devices: int,
        clients_per_device: float,
        pooled_on: Placement | None = None,
        room_on_device: float = 0,
    ) -> None:
        self.batcher, self.ladder, self._front_end = batcher, ladder, ladder.model.front_end
        self._targets = Targets(batcher.utterances, ladder.model, batcher.max_tokens)
        self._jobs = JobMaker(batcher, ladder, self._targets, chunking)
        self._clients_per_device, self._pooled_on = clients_per_device, pooled_on
        self.timetable = Timetable(devices, ladder.cost)
        sample = self._sample(batcher, np.arange(len(batcher.clients))) or self._sample_of_usable()
        sizes = {kind: _client_count(jobs) for kind, jobs in sample.items()}
        self.buckets = {
            kind: self._buckets(jobs, share=sizes[kind] / sum(sizes.values()))
            for kind, jobs in sample.items()
        }
        # Found once, since another thread may add kinds while a round is planned.
        self._first_buckets = next(iter(self.buckets.values()))
        self._widest = max(kind.width for kind in self.buckets)
        self._kept, self._is_first_round = self._kept_within(room_on_device), True
        self.bytes_on_device = self._kept.size if self._kept else 0  # of the speech that each keeps

    def waves(self, clients: np.ndarray, round_number: int, counts: WaveCounts) -> Iterator[Wave]:
        """There is at least one. A wave's audio is read when the wave is asked for."""
        read, is_empty = Reader(self.batcher.utterances, self._front_end), True
        features: WaveFeatures = read.written_on_host
        if self._pooled_on is not None:
            features = functools.partial(read.sent_with_wave, self._pooled_on)
        # The first round sends its own speech, so that all the rest is read while it compiles.
        if self._kept and not self._is_first_round:
            features = self._kept
        self._is_first_round = False
        for plan in self.plans(clients, round_number, counts):
            is_empty = False
            yield assemble(plan, self.ladder, functools.partial(self._fill, features))
        if is_empty:
            yield blank_wave(self._first_buckets, self.ladder, self.timetable.devices)

    def plans(
        self, clients: np.ndarray, round_number: int, counts: WaveCounts
    ) -> Iterator[WaveOutline]:
        """The waves without their audio. Put the largest clients first."""
        places = self.timetable.devices * self._widest
        at_once = min(_CLIENTS_PER_PLACE * places, max(_MOST_CLIENTS_AT_ONCE, places))
        for first in range(0, len(clients), at_once):
            part = np.asarray(clients[first : first + at_once])
            steps = self.batcher.batches(part, round_number)
            picks = self._jobs.picks(part, steps)
            counts.left_out += len(steps.examples) - len(picks.utterance)
            counts.utterances += len(picks.utterance)
            counts.frames += int(self._targets.frames[picks.utterance].sum())
            labels = picks.labels * bool(self.ladder.model.joint_operations)  # Fewer cases.
            useful = ragged.for_each(self.ladder.row_operations, picks.positions, labels)
            counts.useful_operations += float(useful.sum())
            for jobs in self._jobs.jobs(picks):
                if jobs.kind not in self.buckets:
                    self.buckets[jobs.kind] = self._buckets([jobs], share=0)
                self.buckets[jobs.kind] = self.buckets[jobs.kind].with_shapes_of(jobs)
                for plan in self.timetable.outlines(jobs, self.buckets[jobs.kind]):
                    counts.add(plan, self.timetable, self.ladder)
                    yield plan

    def _buckets(self, sample: Sequence[Jobs], share: float) -> Buckets:
        expected: set[Shape] = set()
        if sample[0].kind.lanes:  # Such a chunk has so many sentences that none is rare.
            trainable = self.batcher.trainable.members
            expected = self.ladder.lane_shapes(self._targets.positions[trainable])
        clients, is_pooled = share * self._clients_per_device, self._pooled_on is not None
        return buckets_for(sample, self.ladder, clients, expected, are_long=is_pooled)

    def _sample(self, batcher: Batcher, among: np.ndarray) -> dict[ChunkKind, list[Jobs]]:
        """Typical jobs of each kind, whose shapes are worth compiling together, or none if rare.

        They have a fixed seed, so that runs which differ only in theirs compile the same programs.
        """
        everyone = np.random.default_rng(0).permutation(among)
        parts = np.array_split(everyone, -(-len(everyone) // _LEAST_SAMPLED_CLIENTS))
        sample, clients, steps = collections.defaultdict(list), 0, 0
        for number in itertools.count():
            for part in parts:
                picks = self._jobs.picks(part, batcher.batches(part, number, seed=0))
                for jobs in self._jobs.jobs(picks):
                    sample[jobs.kind].append(jobs)
                    clients, steps = clients + _client_count([jobs]), steps + len(jobs.in_steps())
                if clients >= _LEAST_SAMPLED_CLIENTS and steps >= _LEAST_SAMPLED_STEPS:
                    return sample
            drawn = (number + 1) * len(everyone)
            if drawn >= _LEAST_SAMPLED_CLIENTS and clients < _LEAST_USABLE_SHARE * drawn:
                break
        return {}

    def _sample_of_usable(self) -> dict[ChunkKind, list[Jobs]]:
        """As if the clients had no other utterances. To know which those are, it encodes all."""
        is_usable = self._targets.counts(np.arange(len(self.batcher.utterances))) > 0
        usable = self.batcher.trainable.filtered(is_usable)
        if not usable.counts.any():
            raise UsageError(
                "No training utterance is usable: each is longer than limits.seconds, or has more "
                "tokens than limits.tokens or than its audio has room for."
            )
        batcher = dataclasses.replace(self.batcher, clients=usable)
        return self._sample(batcher, np.flatnonzero(usable.counts))

    def _kept_within(self, room: float) -> KeptOnDevices | None:
        if self._pooled_on is None or not room:
            return None
        used, lengths = self.batcher.trainable.members, np.zeros_like(self._targets.frames)
        lengths[used] = self._targets.frames[used] + self._front_end.overhang
        kept = KeptOnDevices(self.batcher.utterances, self._front_end, lengths, self._pooled_on)
        return kept if kept.size <= room and lengths.sum() <= MOST_FRAMES else None

    def _fill(self, features: WaveFeatures, jobs: Jobs, placed: Placed, buffers: Batch) -> Batch:
        picks, seat, counts = jobs.contents.of(placed.batch)
        batch, device, offsets = take(placed, ragged.owners(counts))
        shape, front_end = Shapes(*np.array(jobs.shapes)[jobs.shape[batch]].T), self._front_end

        slot = seat.row * shape.slots + seat.slot
        buffers.frames[device, offsets.frames + slot] = self._targets.frames[picks.utterance]
        buffers.numbers[device, offsets.numbers + slot] = picks.number

        label, follows = offsets.labels + seat.row * shape.labels + seat.label, seat.slot > 0
        buffers.labels[...] = NO_LABEL
        buffers.labels[device[follows], label[follows] - 1] = SEPARATOR
        tokens = self._targets.tokens(picks.utterance)
        buffers.labels[np.repeat(device, picks.labels), ragged.ranges(label, picks.labels)] = tokens

        row_frames = shape.positions * front_end.stride + front_end.overhang
        frame = seat.row * row_frames + seat.position * front_end.stride
        wanted = Wanted(picks.utterance, device, offsets.features // front_end.channels + frame)
        most = buffers.frames.shape[1]
        return buffers._replace(features=features(wanted, buffers.features, most))


def _client_count(sample: Sequence[Jobs]) -> int:
    return sum(len(ragged.run_lengths(jobs.client)) for jobs in sample)
