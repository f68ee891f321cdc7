"""A round's clients as waves of padded speech."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from fl_jax.data.packing import ClientSizes, ShapeSet, UtteranceSize, pack
from fl_jax.data.planner import Planner
from fl_jax.errors import UsageError
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.waves import MOST_STEPS_IN_WAVE, ClientPlan, Layout, lay_out
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import FrontEnd, position_count

_SAMPLED_CLIENTS = 256
_MOST_SLOTS = 32
_WAVE_BYTES_PER_DEVICE = 32 * 2**20


@dataclasses.dataclass
class WaveCounts:
    """Counts for one round: frames computed, padding included, and utterances left out."""

    computed_frames: int = 0
    left_out: int = 0


def wave_width(
    shape: Shape, front_end: FrontEnd, steps: int, devices: int, clients_per_device: int
) -> int:
    frame_bytes = front_end.channels * front_end.dtype.itemsize
    client_bytes = steps * shape.rows * shape.positions * front_end.stride * frame_bytes
    return devices * min(max(_WAVE_BYTES_PER_DEVICE // client_bytes, 1), clients_per_device)


class SpeechCohorts:
    """Reads, packs and pads the audio of a round's clients, and of nobody else.

    Args:
      devices: How many devices share a wave.
      clients_per_device: The most clients that a wave should hold for one of them.
      most_shapes: A limit on the batch shapes, each of which costs a compilation.
    """

    def __init__(
        self,
        planner: Planner,
        model: SpeechModel,
        *,
        devices: int,
        clients_per_device: int,
        most_shapes: int,
    ) -> None:
        self._planner, self._utterances = planner, planner.utterances
        self._front_end, self._tokenizer = model.front_end, model.tokenizer
        self._can_learn = model.can_learn
        self._devices, self._clients_per_device = devices, clients_per_device
        self._targets = functools.lru_cache(2**16)(self._encode)
        frames = self._front_end.frame_count(self._utterances.samples)
        self._positions = position_count(frames, self._front_end.stride)
        sample = self._sampled = self._sample()
        trainable = planner.trainable(np.arange(len(self._utterances)))
        self.shapes = ShapeSet(
            [self._sizes(plan)[:MOST_STEPS_IN_WAVE] for plan in sample],
            self._positions[trainable],
            np.minimum(self._most_labels(trainable), planner.max_tokens),
            most=most_shapes,
            most_slots=_MOST_SLOTS if model.packs_rows else 1,
            attention_length=model.attention_length,
        )
        self._steps = min(max(len(plan.batches) for plan in sample), MOST_STEPS_IN_WAVE)

    def waves(
        self, clients: Iterable[int], round_number: int, counts: WaveCounts
    ) -> Iterator[Cohort]:
        """Clients of one shape share waves. A wave's audio is read when the wave is asked for."""
        waiting: dict[Shape, list[ClientPlan]] = collections.defaultdict(list)
        for client in clients:
            plan = self._usable(self._planner.plan(int(client), round_number), counts)
            if not plan.batches:
                continue
            shape = self.shapes.fit(self._sizes(plan))
            positions = len(plan.batches) * shape.rows * shape.positions
            counts.computed_frames += positions * self._front_end.stride
            waiting[shape].append(plan)
            if len(waiting[shape]) == self._width(shape):
                yield from self._waves_of(waiting.pop(shape), shape)
        for shape, plans in waiting.items():
            yield from self._waves_of(plans, shape)
        if not counts.computed_frames:
            yield self.padding_wave(self.shapes.shapes[0])

    def padding_wave(self, shape: Shape) -> Cohort:
        return self._read(Layout([], self._width(shape), self._steps), shape)

    def typical_work(self) -> list[tuple[int, Shape]]:
        """The number of steps, and their shape, for each of a sample of clients."""
        return [
            (len(self._planner.plan(plan.client_id, 0).batches), self.shapes.fit(self._sizes(plan)))
            for plan in self._sampled
        ]

    def _waves_of(self, plans: list[ClientPlan], shape: Shape) -> Iterator[Cohort]:
        width = self._width(shape)
        for layout in lay_out(plans, width=width, steps=self._steps, devices=self._devices):
            yield self._read(layout, shape)

    def _width(self, shape: Shape) -> int:
        return wave_width(
            shape, self._front_end, self._steps, self._devices, self._clients_per_device
        )

    def _read(self, layout: Layout, shape: Shape) -> Cohort:
        indices = (index for plan in layout.plans for batch in plan.batches for index in batch)
        features = self._utterances.features(self._front_end, indices)
        batches = Batch.empty((layout.width, layout.steps), shape, self._front_end)
        for position, plan in layout.placed():
            for step, (batch, sizes) in enumerate(
                zip(plan.batches, self._sizes(plan), strict=True)
            ):
                for row, members in enumerate(pack(sizes, shape) or ()):
                    content = [(features[batch[m]], self._targets(batch[m]), m) for m in members]
                    batches.fill((position, step, row), content, self._front_end.stride)
        return layout.cohort(batches)

    def _sizes(self, plan: ClientPlan) -> ClientSizes:
        return [
            [
                UtteranceSize(int(self._positions[index]), len(self._targets(index)))
                for index in batch
            ]
            for batch in plan.batches
        ]

    def _most_labels(self, indices: np.ndarray) -> np.ndarray:
        if self._tokenizer.spells:  # That spares encoding the whole corpus.
            return self._utterances.text_lengths[indices] + 2
        return np.array([len(self._targets(index)) for index in indices.tolist()])

    def _usable(self, plan: ClientPlan, counts: WaveCounts) -> ClientPlan:
        """Without the utterances that have too many tokens, for the limit or for their audio."""
        batches = [
            [index for index in batch if len(self._targets(index))] for batch in plan.batches
        ]
        counts.left_out += sum(map(len, plan.batches)) - sum(map(len, batches))
        return plan._replace(batches=[batch for batch in batches if batch])

    def _encode(self, index: int) -> np.ndarray:
        """An utterance's targets; none if it cannot be trained on."""
        targets = self._tokenizer.encode(self._utterances.text(index))
        fits = self._can_learn(targets, self._positions[index])
        return targets if fits and len(targets) <= self._planner.max_tokens else targets[:0]

    def _sample(self) -> list[ClientPlan]:
        population = len(self._planner.clients)
        rounds = math.ceil(_SAMPLED_CLIENTS / 4 / population)
        clients = np.random.default_rng(0).permutation(population).tolist()
        plans = (self._planner.plan(client, r) for r in range(rounds) for client in clients)
        plans = (plan._replace(batches=plan.batches[: MOST_STEPS_IN_WAVE + 1]) for plan in plans)
        usable = (
            plan for plan in (self._usable(plan, WaveCounts()) for plan in plans) if plan.batches
        )
        sample = list(itertools.islice(usable, _SAMPLED_CLIENTS))
        if not sample:
            raise UsageError(
                "No training utterance is usable: each is longer than limits.seconds, or has more "
                "tokens than limits.tokens or than its audio has room for."
            )
        return sample
