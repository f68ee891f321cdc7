"""A client's round as a timetable's job: its usable utterances, packed in each step's rows."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fl_jax.data.packing import UtteranceSize
from fl_jax.data.planner import Planner
from fl_jax.data.shapes import ShapeLadder
from fl_jax.execution.timetable import Job, MicroBatch, Step
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Shape
from fl_jax.speech.front_end import position_count


class PackedBatch(NamedTuple):
    """A step's utterances, and for each row of one of its batches the indices into them."""

    step: Sequence[int]
    rows: Sequence[Sequence[int]]

    @property
    def utterances(self) -> list[int]:
        return [self.step[member] for row in self.rows for member in row]


class Jobs:
    """Makes each client's job from the settings and its own utterances, and from nothing else.

    Args:
      width: How many clients a device trains side by side, given their shape.
      one_by_one: A step's sentences are micro-batches of their own, so none is padded to another's
        length. That suits a CPU, which one sentence keeps busy.
    """

    def __init__(
        self, planner: Planner, ladder: ShapeLadder, width: Callable[[Shape], int], one_by_one: bool
    ) -> None:
        self._planner, self._ladder = planner, ladder
        self._width, self._one_by_one = width, one_by_one
        self.targets = functools.lru_cache(2**16)(self._encode)
        front_end = ladder.model.front_end
        frames = front_end.frame_count(planner.utterances.samples)
        self.positions = position_count(frames, front_end.stride)

    def of(self, client: int, round_number: int, most_steps: int | None = None) -> tuple[Job, int]:
        """The job, and how many utterances it leaves out for having too many tokens."""
        plan = self._planner.plan(client, round_number)
        planned = plan.batches[:most_steps]
        usable = ([index for index in batch if len(self.targets(index))] for batch in planned)
        batches = [batch for batch in usable if batch]
        left_out = sum(map(len, planned)) - sum(map(len, batches))
        job = Job(client, plan.weight, list(map(self._step, batches)))
        if len(set(job.shapes)) > 1 and self.width(job) > 1:
            # Clients side by side must have the same shape in every step.
            shape, rows = self._ladder.fit([self._sizes(batch) for batch in batches])
            contents = map(PackedBatch, batches, rows)
            job = job._replace(steps=[[MicroBatch(shape, content)] for content in contents])
        return job, left_out

    def width(self, job: Job) -> int:
        if self._one_by_one and self._ladder.has_sentence(job.shapes):
            return 1
        return self._width(max(job.shapes, key=self._ladder.cost))

    def first_steps(self, job: Job, count: int, devices: int) -> Job:
        """Packed anew, in rows that divide among the devices."""
        batches = [step[0].content.step for step in job.steps[:count]]
        return job._replace(steps=[self._whole_step(batch, devices) for batch in batches])

    def _step(self, batch: Sequence[int]) -> Step:
        sizes = self._sizes(batch)
        if not (self._one_by_one and self._ladder.has_sentence(sizes)):
            return self._whole_step(batch, devices=1)
        return [
            MicroBatch(shape, PackedBatch(batch, [members]), share=len(members) / len(batch))
            for shape, members in self._ladder.micro_batches(sizes)
        ]

    def _whole_step(self, batch: Sequence[int], devices: int) -> Step:
        shape, (rows,) = self._ladder.fit([self._sizes(batch)], devices)
        return [MicroBatch(shape, PackedBatch(batch, rows))]

    def _sizes(self, batch: Sequence[int]) -> list[UtteranceSize]:
        return [UtteranceSize(int(self.positions[i]), len(self.targets(i))) for i in batch]

    def _encode(self, index: int) -> np.ndarray:
        text, most_tokens = self._planner.utterances.text(index), self._planner.max_tokens
        return usable_targets(self._ladder.model, text, self.positions[index], most_tokens)


def usable_targets(model: SpeechModel, text: str, positions: int, most_tokens: int) -> np.ndarray:
    """An utterance's targets; none if it cannot be trained on."""
    targets = model.tokenizer.encode(text)
    fits = model.can_learn(targets, positions) and len(targets) <= most_tokens
    return targets if fits else targets[:0]
