"""A client's round as a timetable's job: its usable utterances, packed in each step's rows."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fl_jax.data.packing import UtteranceSize
from fl_jax.data.planner import Planner
from fl_jax.data.shapes import ShapeLadder
from fl_jax.execution.timetable import Job
from fl_jax.speech.batch import Shape
from fl_jax.speech.front_end import position_count


class PackedStep(NamedTuple):
    """A step's utterances, and for each row the indices into them."""

    utterances: Sequence[int]
    rows: Sequence[Sequence[int]]


class Jobs:
    """Makes each client's job from the settings and its own utterances, and from nothing else.

    Args:
      width: How many clients a device trains side by side, given their shape.
    """

    def __init__(
        self, planner: Planner, ladder: ShapeLadder, width: Callable[[Shape], int]
    ) -> None:
        self._planner, self._ladder, self._width = planner, ladder, width
        self.targets = functools.lru_cache(2**16)(self._encode)
        front_end = ladder.model.front_end
        frames = front_end.frame_count(planner.utterances.samples)
        self._positions = position_count(frames, front_end.stride)

    def of(self, client: int, round_number: int, most_steps: int | None = None) -> tuple[Job, int]:
        """The job, and how many utterances it leaves out for having too many tokens."""
        plan = self._planner.plan(client, round_number)
        planned = plan.batches[:most_steps]
        usable = ([index for index in batch if len(self.targets(index))] for batch in planned)
        batches = [batch for batch in usable if batch]
        left_out = sum(map(len, planned)) - sum(map(len, batches))
        job = self._fitted(Job(client, plan.weight, (), ()), batches, devices=1)
        if len(set(job.shapes)) > 1 and self.width(job) > 1:
            # Clients side by side must have the same shape in every step.
            shape, rows = self._ladder.fit([self._sizes(batch) for batch in batches])
            steps = list(map(PackedStep, batches, rows))
            job = job._replace(shapes=[shape] * len(batches), contents=steps)
        return job, left_out

    def width(self, job: Job) -> int:
        return self._width(max(job.shapes, key=self._ladder.cost))

    def first_steps(self, job: Job, count: int, devices: int) -> Job:
        """Packed anew, in rows that divide among the devices."""
        return self._fitted(job, [step.utterances for step in job.contents[:count]], devices)

    def _fitted(self, job: Job, batches: Sequence[Sequence[int]], devices: int) -> Job:
        fits = [self._ladder.fit([self._sizes(batch)], devices) for batch in batches]
        steps = [PackedStep(batch, fit.rows[0]) for batch, fit in zip(batches, fits, strict=True)]
        return job._replace(shapes=[fit.shape for fit in fits], contents=steps)

    def _sizes(self, batch: Sequence[int]) -> list[UtteranceSize]:
        return [UtteranceSize(int(self._positions[i]), len(self.targets(i))) for i in batch]

    def _encode(self, index: int) -> np.ndarray:
        """An utterance's targets; none if it cannot be trained on."""
        model = self._ladder.model
        targets = model.tokenizer.encode(self._planner.utterances.text(index))
        fits = model.can_learn(targets, self._positions[index])
        return targets if fits and len(targets) <= self._planner.max_tokens else targets[:0]
