"""A round's clients as waves of padded speech."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fl_jax.data.grouping import evened
from fl_jax.data.packing import ClientNeeds, Need, ShapeSet, pack
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.schedule import LocalSchedule, capped_weight
from fl_jax.federated.waves import MOST_STEPS_IN_WAVE, ClientPlan, Layout, lay_out
from fl_jax.privacy.seeds import Purpose, generator
from fl_jax.speech.batch import STRIDE, Batch, Shape, position_count
from fl_jax.speech.ctc import positions_needed
from fl_jax.speech.features import MELS, SAMPLE_RATE
from fl_jax.speech.tokenizer import Tokenizer

_SAMPLED_CLIENTS = 256
_MOST_CLIPS_A_UNIT = 50
_WAVE_BYTES_PER_DEVICE = 32 * 2**20


@dataclasses.dataclass(frozen=True)
class Planner:
    """Decides what each client trains on, from the corpus's index alone.

    Attributes:
      clients: Each client's utterances.
      in_seconds: Batch sizes and the weight cap are in seconds of audio, not in utterances.
      max_seconds, max_tokens: Longer utterances are left out of training.
    """

    utterances: Utterances
    clients: Sequence[np.ndarray]
    schedule: LocalSchedule
    seed: int
    in_seconds: bool = False
    weight_cap: float | None = None
    max_seconds: float = 30.0
    max_tokens: int = 400

    def plan(self, client: int, round_number: int) -> ClientPlan:
        rng = generator(self.seed, Purpose.SHUFFLING, round_number, client)
        own = self.clients[client]
        if self.schedule.steps and self.schedule.shuffle and self.weight_cap is None:
            # A few steps reach only the start of a shuffle, so a large client is spared the rest.
            reach = math.ceil(self.schedule.steps * self.schedule.batch_size * _MOST_CLIPS_A_UNIT)
            own = rng.choice(own, reach, replace=False) if len(own) > reach else own
        own = self.trainable(own)
        sizes = self.utterances.samples[own] / SAMPLE_RATE if self.in_seconds else np.ones(len(own))
        batches = [own[batch].tolist() for batch in self.schedule.batches(sizes, rng)]
        if self.schedule.shuffle:
            batches = evened(batches, self.utterances.samples, not self.in_seconds, rng)
        return ClientPlan(client, batches, capped_weight(sizes.sum(), self.weight_cap))

    def trainable(self, indices: np.ndarray) -> np.ndarray:
        return indices[self.utterances.samples[indices] <= self.max_seconds * SAMPLE_RATE]


@dataclasses.dataclass
class Usage:
    """Counts for one round: frames computed, padding included, and utterances left out."""

    computed_frames: int = 0
    left_out: int = 0


def wave_width(shape: Shape, steps: int, devices: int, clients_per_device: int) -> int:
    client_bytes = steps * shape.rows * shape.positions * STRIDE * MELS * 2
    return devices * min(max(_WAVE_BYTES_PER_DEVICE // client_bytes, 1), clients_per_device)


class SpeechCohorts:
    """Reads, packs and pads the audio of a round's clients, and of nobody else.

    Args:
      devices: How many devices share a wave.
      clients_per_device: The most clients that a wave should hold for one of them.
      most_shapes, most_slots, attention_length: See `ShapeSet`.
    """

    def __init__(
        self,
        planner: Planner,
        tokenizer: Tokenizer,
        *,
        devices: int,
        clients_per_device: int,
        most_shapes: int,
        most_slots: int,
        attention_length: int,
    ) -> None:
        self._planner, self._utterances, self._tokenizer = planner, planner.utterances, tokenizer
        self._devices, self._clients_per_device = devices, clients_per_device
        self._targets = functools.lru_cache(2**16)(self._encode)
        self._positions = position_count(self._utterances.frames)
        sample = self._sampled = self._sample()
        trainable = planner.trainable(np.arange(len(self._utterances)))
        self.shapes = ShapeSet(
            [self._needs(plan)[:MOST_STEPS_IN_WAVE] for plan in sample],
            self._positions[trainable],
            # No tokenizer gives more than a token a character, and two boundaries.
            np.minimum(self._utterances.text_lengths[trainable] + 2, planner.max_tokens),
            most=most_shapes,
            most_slots=most_slots,
            attention_length=attention_length,
        )
        self._steps = min(max(len(plan.batches) for plan in sample), MOST_STEPS_IN_WAVE)

    def waves(self, clients: Iterable[int], round_number: int, usage: Usage) -> Iterator[Cohort]:
        """Clients of one shape share waves. A wave's audio is read when the wave is asked for."""
        waiting: dict[Shape, list[ClientPlan]] = collections.defaultdict(list)
        for client in clients:
            plan = self._usable(self._planner.plan(int(client), round_number), usage)
            if not plan.batches:
                continue
            shape = self.shapes.fit(self._needs(plan))
            usage.computed_frames += len(plan.batches) * shape.rows * shape.positions * STRIDE
            waiting[shape].append(plan)
            if len(waiting[shape]) == self._width(shape):
                yield from self._waves_of(waiting.pop(shape), shape)
        for shape, plans in waiting.items():
            yield from self._waves_of(plans, shape)
        if not usage.computed_frames:
            yield self.padding_wave(self.shapes.shapes[0])

    def padding_wave(self, shape: Shape) -> Cohort:
        return self._read(Layout([], self._width(shape), self._steps), shape)

    def typical_work(self) -> list[tuple[int, Shape]]:
        """The number of steps, and their shape, for each of a sample of clients."""
        return [
            (len(self._planner.plan(plan.client_id, 0).batches), self.shapes.fit(self._needs(plan)))
            for plan in self._sampled
        ]

    def _waves_of(self, plans: list[ClientPlan], shape: Shape) -> Iterator[Cohort]:
        width = self._width(shape)
        for layout in lay_out(plans, width=width, steps=self._steps, devices=self._devices):
            yield self._read(layout, shape)

    def _width(self, shape: Shape) -> int:
        return wave_width(shape, self._steps, self._devices, self._clients_per_device)

    def _read(self, layout: Layout, shape: Shape) -> Cohort:
        features = self._utterances.features(
            index for plan in layout.plans for batch in plan.batches for index in batch
        )
        batches = Batch.empty((layout.width, layout.steps), shape)
        for position, plan in layout.placed():
            for step, (batch, needs) in enumerate(
                zip(plan.batches, self._needs(plan), strict=True)
            ):
                for row, members in enumerate(pack(needs, shape) or ()):
                    content = [(features[batch[m]], self._targets(batch[m]), m) for m in members]
                    batches.fill((position, step, row), content)
        return layout.cohort(batches)

    def _needs(self, plan: ClientPlan) -> ClientNeeds:
        return [
            [Need(int(self._positions[index]), len(self._targets(index))) for index in batch]
            for batch in plan.batches
        ]

    def _usable(self, plan: ClientPlan, usage: Usage) -> ClientPlan:
        """Without the utterances that have too many tokens, for the limit or for their audio."""
        batches = [
            [index for index in batch if len(self._targets(index))] for batch in plan.batches
        ]
        usage.left_out += sum(map(len, plan.batches)) - sum(map(len, batches))
        return plan._replace(batches=[batch for batch in batches if batch])

    def _encode(self, index: int) -> np.ndarray:
        """An utterance's targets; none if it cannot be trained on."""
        targets = self._tokenizer.encode(self._utterances.text(index))
        fits = positions_needed(targets) <= self._positions[index]
        return targets if fits and len(targets) <= self._planner.max_tokens else targets[:0]

    def _sample(self) -> list[ClientPlan]:
        population = len(self._planner.clients)
        rounds = math.ceil(_SAMPLED_CLIENTS / 4 / population)
        clients = np.random.default_rng(0).permutation(population).tolist()
        plans = (self._planner.plan(client, r) for r in range(rounds) for client in clients)
        plans = (plan._replace(batches=plan.batches[: MOST_STEPS_IN_WAVE + 1]) for plan in plans)
        usable = (plan for plan in (self._usable(plan, Usage()) for plan in plans) if plan.batches)
        sample = list(itertools.islice(usable, _SAMPLED_CLIENTS))
        if not sample:
            raise UsageError(
                "No training utterance is usable: each is longer than limits.seconds, or has more "
                "tokens than limits.tokens or than its audio has room for."
            )
        return sample
