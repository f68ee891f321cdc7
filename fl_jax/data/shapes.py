"""The shapes that a step's batch may have.

A shape decides how much is padding, and also how sums are rounded: in bfloat16, another shape moves
a client's update by about 1% of the clipping bound. So nothing here looks at the corpus. The sizes
come from the settings, and each step takes the least that holds its own utterances.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fl_jax.data.packing import UtteranceSize, pack
from fl_jax.data.planner import Planner
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import SAMPLE_RATE, position_count

# Commands and words are alike in length, so packing them would only make attention dearer.
_UNPACKED_SECONDS = 2.0
# Rows for sentences, and for a step with an utterance that would all but fill one of those.
_ROW_SECONDS, _LONG_ROW_SECONDS, _MOST_OF_ROW = 16.0, 33.0, 0.75
# A micro-batch has a cost of its own, in adding up its gradient, so shorter speech shares one.
_LEAST_MICRO_BATCH_SECONDS = 4.0
# Quick English has 20 characters a second. A batch with more gets room for twice as many.
_LABELS_PER_SECOND = 20
# Of a full batch in seconds, what is added for the gaps that packing leaves.
_PACKING_SLACK = 0.1
# Past a full batch, each rung adds this share, over the number of rungs.
_GROWTH_PAST_FULL = 0.6

StepSizes = Sequence[UtteranceSize]


class Fit(NamedTuple):
    """A shape, and for each step the utterances of each row, as indices into the step."""

    shape: Shape
    rows: list[list[list[int]]]


class SpeechSteps:
    """A model's `BatchFormat`.

    Args:
      fixed_cost: That of a step on nothing, in positions.
    """

    def __init__(self, model: SpeechModel, fixed_cost: float = 0.0) -> None:
        self.model, self.fixed_cost = model, fixed_cost
        self.row_operations = functools.cache(functools.partial(model.step_operations, 1))

    def cost(self, shape: Shape) -> float:
        return self.fixed_cost + self.size(shape)

    def size(self, shape: Shape) -> float:
        """In positions, each weighed by its matrix products."""
        return shape.rows * shape.positions * (1 + shape.positions / self.model.attention_length)

    def arrays(self, shape: Shape) -> Batch:
        return Batch.outline(shape, self.model.front_end)


class ShapeLadder(SpeechSteps):
    """Shapes of growing size.

    Args:
      planner: Only its settings are read.
      rungs: How many sizes there are within a factor of ten, or up to a full batch in seconds.
    """

    def __init__(
        self, model: SpeechModel, planner: Planner, rungs: int, fixed_cost: float = 0.0
    ) -> None:
        super().__init__(model, fixed_cost)
        self._rungs = rungs
        self._batch_size, self._in_seconds = planner.schedule.batch_size, planner.in_seconds
        self._max_seconds = planner.max_seconds
        # In a full batch; for one in seconds, if each lasts a second.
        self._most_utterances = max(int(self._batch_size), 1)
        self._positions = functools.cache(self._count_positions)
        self._label_room = functools.cache(self._find_label_room)

    def fit(self, steps: Sequence[StepSizes], devices: int = 1) -> Fit:
        """One shape for all these steps, whose rows can be divided among `devices`."""
        longest = max(size.positions for step in steps for size in step)
        labels = max(size.labels for step in steps for size in step)
        if devices == 1 and (
            longest <= self._positions(_UNPACKED_SECONDS) or not self.model.packs_rows
        ):
            positions = self._row_length(longest)
            rows = self._row_count(max(map(len, steps)))
            shape = Shape(rows, positions, 1, self._label_room(positions, labels))
            return Fit(shape, [[[index] for index in range(len(step))] for step in steps])
        total = max(sum(size.positions for size in step) for step in steps)
        for shape in self._packed_shapes(total, longest, labels, devices):
            packed = [pack(step, shape) for step in steps]
            if all(len(rows) <= shape.rows for rows in packed):
                return Fit(shape, packed)
        raise AssertionError("the ladder has no end")

    def has_sentence(self, sizes: StepSizes | Sequence[Shape]) -> bool:
        return max(size.positions for size in sizes) > self._positions(_UNPACKED_SECONDS)

    def micro_batches(self, step: StepSizes) -> list[tuple[Shape, list[int]]]:
        """Shapes of one row, each with its utterances. A sentence gets one of about its length."""
        seconds = _LEAST_MICRO_BATCH_SECONDS if self.model.packs_rows else 1
        least = self._row_length(self._positions(min(seconds, self._max_seconds)))
        alone, together = [], []
        for index, size in enumerate(step):
            shape = self._one_row(max(self._row_length(size.positions), least), size.labels)
            if self.model.packs_rows and shape == self._one_row(least, 0):
                together.append(index)
            else:
                alone.append((shape, [index]))
        shared = self._one_row(least, 0)._replace(slots=math.ceil(_LEAST_MICRO_BATCH_SECONDS))
        rows = pack([step[index] for index in together], shared)
        return alone + [(shared, [together[member] for member in row]) for row in rows]

    def _one_row(self, positions: int, labels: int) -> Shape:
        return Shape(1, positions, 1, self._label_room(positions, labels))

    def _packed_shapes(
        self, total: int, longest: int, labels: int, devices: int
    ) -> Iterator[Shape]:
        is_short = longest <= _MOST_OF_ROW * self._positions(_ROW_SECONDS)
        row_seconds = _ROW_SECONDS if is_short else _LONG_ROW_SECONDS
        if devices > 1:  # Up to half as long again, so that no device gets a sliver.
            row_seconds *= 1.5
        for seconds in self._step_seconds():
            rows = devices * math.ceil(seconds / row_seconds / devices)
            if devices == 1 and not self._in_seconds:
                rows = min(rows, self._most_utterances)
            # Fewer and longer rows for a long utterance, which would else climb the ladder far.
            while not is_short and rows > devices and self._positions(seconds / rows) < longest:
                rows -= devices
            positions = self._positions(seconds / rows)
            if positions >= longest and rows * positions >= total:
                slots = math.ceil(seconds / rows)
                slots = slots if self._in_seconds else min(slots, self._most_utterances)
                yield Shape(rows, positions, slots, self._label_room(positions, labels))

    def _step_seconds(self) -> Iterator[float]:
        """The sizes of packed steps."""
        if not self._in_seconds:
            yield from self._lengths()
        # Closer together towards a full batch, where most of the work is.
        full = (1 + _PACKING_SLACK) * self._batch_size
        yield from (full * (rung / self._rungs) ** 1.5 for rung in range(1, self._rungs))
        growth = 1 + _GROWTH_PAST_FULL / self._rungs
        yield from (full * growth**power for power in itertools.count())

    def _lengths(self) -> Iterator[float]:
        """Seconds in even ratios, from the 1 s of a command. The coarsest has one for all words."""
        per_doubling = round(self._rungs * math.log10(2))
        if per_doubling < 2:
            return (2 ** (rung + 0.5) for rung in itertools.count())
        return itertools.chain([0.5], (2 ** (rung / per_doubling) for rung in itertools.count()))

    def _row_length(self, longest: int) -> int:
        lengths = (self._positions(min(seconds, self._max_seconds)) for seconds in self._lengths())
        return next(length for length in lengths if length >= longest)

    def _row_count(self, utterances: int) -> int:
        """A full batch's, or one of fewer and coarser counts than there are lengths."""
        rows, ratio = self._most_utterances, 100 ** (1 / self._rungs)
        while rows < utterances:
            rows = math.ceil(rows * min(ratio, 2))
        while utterances <= (fewer := min(round(rows / ratio), rows - 1)):
            rows = fewer
        return rows

    def _find_label_room(self, positions: int, most_labels: int) -> int:
        front_end = self.model.front_end
        seconds = positions * front_end.stride / front_end.frames_per_second
        if self._positions(1) == self._positions(2):
            seconds = 1  # Whisper's rows say nothing of the speech in them.
        room = math.ceil(_LABELS_PER_SECOND * seconds)
        while room < most_labels:
            room *= 2
        return bisect.bisect_left(
            range(1, room + 1),
            True,
            key=lambda n: not self.model.can_learn(np.arange(n), positions),
        )

    def _count_positions(self, seconds: float) -> int:
        front_end = self.model.front_end
        frames = front_end.frame_count(int(seconds * SAMPLE_RATE))
        return int(position_count(frames, front_end.stride))
