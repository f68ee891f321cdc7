"""The shapes that a step's batch may have.

A shape decides how much is padding, and also how sums are rounded: in bfloat16, another shape moves
a client's update by about 1% of the clipping bound. So nothing here looks at the corpus. The sizes
come from the settings, and each step takes the least that holds its own utterances.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fl_jax import ragged
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.packing import Picks, Seats, Shapes, pack
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.front_end import SAMPLE_RATE, position_count
from fl_jax.trees.axes import take

# Commands and words are alike in length, so packing them would only make attention dearer.
_UNPACKED_SECONDS = 2.0
# The row that holds nearly any command or word, and so few rows that fewer would save nothing.
_WORD_SECONDS, _WORD_ROWS = 1.4, 4
_USUAL_SENTENCE_SECONDS = 10.0
# Rows for sentences, and for a step with an utterance that would all but fill one of those.
_ROW_SECONDS, _LONG_ROW_SECONDS, _MOST_OF_ROW = 16.0, 33.0, 0.75
# A micro-batch has a cost of its own, in adding up its gradient, so shorter speech shares one.
_LEAST_MICRO_BATCH_SECONDS = 4.0
# Of a full batch in seconds, what is added for the gaps that packing leaves.
_PACKING_SLACK = 0.1
# Past a full batch, each rung adds this share, over the number of rungs.
_GROWTH_PAST_FULL = 0.6
# A GPU's matrix units take rows of a multiple of this. XLA would copy any other to pad it.
_ALIGNMENT = 8


class Fit(NamedTuple):
    """For each pick: the shape of its batch, its seat there, and which of its step's that is."""

    shape: Shapes
    seat: Seats
    micro_batch: np.ndarray


Fitting = Callable[[Picks], Fit]


class ShapeLadder:
    """Shapes of growing size, and a model's `BatchFormat`.

    Args:
      batcher: Only its settings are read.
      rungs: How many sizes there are within a factor of ten, or up to a full batch in seconds.
      fixed_cost: That of a step on nothing, in positions.
      devices: How many divide the rows of a whole step's batch.
    """

    def __init__(
        self,
        model: SpeechModel,
        batcher: Batcher,
        rungs: int,
        fixed_cost: float = 0.0,
        devices: int = 1,
    ) -> None:
        self.model, self.fixed_cost, self._rungs, self.devices = model, fixed_cost, rungs, devices
        self._encoder_operations = functools.cache(functools.partial(model.step_operations, 1))
        self._batch_size, self._in_seconds = batcher.schedule.batch_size, batcher.in_seconds
        self._max_seconds = batcher.max_seconds
        # In a full batch; for one in seconds, if each lasts a second.
        self._most_utterances = max(int(self._batch_size), 1)
        self._positions = functools.cache(self._count_positions)
        self._label_room = functools.cache(self._find_label_room)
        self._row_length = functools.cache(self._find_row_length)
        self._lane_row = functools.lru_cache(2**16)(self._find_lane_row)
        self._round_up = functools.cache(self._find_round_up)
        self._long_rows = functools.lru_cache(2**16)(self._find_long_rows)

    def cost(self, shape: Shape) -> float:
        return self.fixed_cost + self.size(shape) / self.devices

    def size(self, shape: Shape) -> float:
        """In positions, each weighed by its matrix products."""
        weight = 1 + shape.positions / self.model.attention_length
        if joint := self.model.joint_operations:
            weight += (shape.labels + 1) * joint / self._encoder_operations(1)
        return shape.rows * shape.positions * weight

    def row_operations(self, positions: int, labels: int) -> float:
        """In the matrix products of a step."""
        pairs = positions * (labels + 1)
        return self._encoder_operations(positions) + pairs * self.model.joint_operations

    def arrays(self, shape: Shape) -> Batch:
        return Batch.outline(shape, self.model.front_end)

    @property
    def word_shape(self) -> Shape:
        """A small batch of commands or words. Only the paper's recogniser pads them cheaply."""
        seconds = _WORD_SECONDS if self.model.packs_rows else 1
        positions = self._aligned(self._positions(min(seconds, self._max_seconds)))
        rows = self._divisible(self._row_count(min(self._most_utterances, _WORD_ROWS)))
        return Shape(rows, positions, 1, self._label_room(positions, 0))

    @property
    def sentence_shape(self) -> Shape:
        """About a full batch of sentences."""
        seconds = min(_USUAL_SENTENCE_SECONDS, self._max_seconds)
        rows = math.ceil(self._batch_size / seconds) if self._in_seconds else self._most_utterances
        positions = self._positions(seconds)
        return Shape(rows, positions, 1, self._label_room(positions, 0))

    def has_sentence(self, picks: Picks, unit: np.ndarray) -> np.ndarray:
        """For each pick, whether a pick of the same `unit`, such as its step, is a sentence."""
        return _largest(picks.positions, unit) > self._positions(_UNPACKED_SECONDS)

    def by_step(self, picks: Picks) -> Fit:
        """Each step is one batch, of a shape that follows that step alone."""
        packed = self._in_long_rows if self._in_seconds else self._in_short_rows
        is_packed = self.has_sentence(picks, picks.step) & self.model.packs_rows
        return either(is_packed, picks, packed, lambda own: self._unpacked(own, own.step))

    def by_client(self, picks: Picks, words_alike: bool) -> Fit:
        """One shape for all of a client's steps. With `words_alike`, `word_shape` at least."""
        return self._unpacked(picks, picks.client, self.word_shape if words_alike else None)

    def by_sentence(self, picks: Picks, alike_together: bool = False) -> Fit:
        """Micro-batches of one row for steps with a sentence, which gets one of about its length.

        With `alike_together`, a full step whose sentences would all get one length is one batch.
        """
        is_apart = self.has_sentence(picks, picks.step)
        if alike_together and not self._in_seconds:
            length = ragged.for_each(self._row_length, picks.positions)
            is_full = _largest(picks.number + 1, picks.step) == max(self._most_utterances, 2)
            is_apart &= ~is_full | (_largest(length, picks.step) > -_largest(-length, picks.step))
        one_by_one = functools.partial(self._one_by_one, row_for=self._own_row)
        return either(is_apart, picks, one_by_one, lambda own: self._unpacked(own, own.step))

    def for_lanes(self, picks: Picks) -> Fit:
        """Micro-batches for all steps, in the few shapes of `lane_shapes`."""
        return self._one_by_one(picks, self._lane_row)

    def lane_shapes(self, positions: np.ndarray) -> set[Shape]:
        """Those of utterances of these lengths, unless one has very many labels."""
        own = {self._lane_row(length, 0) for length in np.unique(positions).tolist()}
        shared = self._shared_row(self._lane_row)
        return {shared if shape.positions == shared.positions else shape for shape in own}

    # A row for each utterance

    def _unpacked(self, picks: Picks, unit: np.ndarray, least: Shape | None = None) -> Fit:
        def shape_for(rows: int, positions: int, labels: int) -> Shape:
            rows = max(self._divisible(self._row_count(rows)), least.rows if least else 1)
            if least and positions <= least.positions:
                length = least.positions
            else:
                length = self._row_length(positions)
            return Shape(rows, length, 1, self._label_room(length, labels))

        zeros = np.zeros_like(picks.step)
        needs = (_largest(x, unit) for x in (picks.number + 1, picks.positions, picks.labels))
        return Fit(_shapes(shape_for, *needs), Seats(picks.number, zeros, zeros, zeros), zeros)

    # A micro-batch for each sentence

    def _one_by_one(self, picks: Picks, row_for: Callable[[int, int], Shape]) -> Fit:
        shared = self._shared_row(row_for)

        def alone(own: Picks) -> Fit:
            zeros = np.zeros_like(own.step)
            shape = _shapes(row_for, own.positions, own.labels)
            return Fit(shape, Seats(zeros, zeros, zeros, zeros), own.number)

        def together(own: Picks) -> Fit:
            shape = Shapes(*(np.full(len(own.step), size) for size in shared))
            seat = pack(own, shape)
            # Each row is a micro-batch, numbered below 0 so that no sentence has its number.
            return Fit(shape, seat._replace(row=np.zeros_like(seat.row)), -1 - seat.row)

        is_short = (picks.positions <= shared.positions) & (picks.labels <= shared.labels)
        return either(is_short & self.model.packs_rows, picks, together, alone)

    def _shared_row(self, row_for: Callable[[int, int], Shape]) -> Shape:
        slots = math.ceil(_LEAST_MICRO_BATCH_SECONDS) if self.model.packs_rows else 1
        return row_for(1, 0)._replace(slots=slots)

    def _own_row(self, positions: int, labels: int) -> Shape:
        seconds = _LEAST_MICRO_BATCH_SECONDS if self.model.packs_rows else 1
        least = self._positions(min(seconds, self._max_seconds))
        positions = self._row_length(max(positions, least))
        return Shape(1, positions, 1, self._label_room(positions, labels))

    def _find_lane_row(self, positions: int, labels: int) -> Shape:
        """Quick speech gets a longer row, since a new shape would compile all the others anew."""
        to_speak = self._positions(min(labels / self.model.labels_per_second, self._max_seconds))
        positions = self._aligned(self._own_row(max(positions, to_speak), 0).positions)
        return Shape(1, positions, 1, self._label_room(positions, labels))

    # Rows as short as their longest utterance allows, since attention grows with their square

    def _in_short_rows(self, picks: Picks) -> Fit:
        longest, labels = _largest(picks.positions, picks.step), _largest(picks.labels, picks.step)
        row = _shapes(self._short_row, longest, labels)
        seat = pack(picks, row)
        rows = ragged.for_each(self._round_up, _largest(seat.row + 1, picks.step))
        rows = self._divisible(np.minimum(rows, self._most_utterances))
        return Fit(row._replace(rows=rows), seat, np.zeros_like(rows))

    def _short_row(self, longest: int, labels: int) -> Shape:
        least = self._positions(min(_LEAST_MICRO_BATCH_SECONDS, self._max_seconds))
        most = self._aligned(self._positions(self._max_seconds))
        positions = min(self._round_up(max(longest, least), _ALIGNMENT), most)
        slots = min(math.ceil(positions / self._positions(1)), self._most_utterances)
        return Shape(1, positions, slots, self._label_room(positions, labels))

    def _find_round_up(self, count: int, multiple: int = 1) -> int:
        """To a power of two, or to one of a few even ratios between them."""
        per_doubling = math.ceil(self._rungs * math.log10(2))
        sizes = (multiple * round(2 ** (rung / per_doubling)) for rung in itertools.count())
        return next(size for size in sizes if size >= count)

    # Long rows, which leave least padding in a batch of so many seconds

    def _in_long_rows(self, picks: Picks) -> Fit:
        """Each step climbs the ladder until a shape holds it."""
        counts = ragged.run_lengths(picks.step)
        total = np.repeat(ragged.sums(picks.positions, counts), counts)
        longest, labels = _largest(picks.positions, picks.step), _largest(picks.labels, picks.step)
        rungs = np.zeros_like(total)
        while True:
            shape = _shapes(self._long_rows, rungs, longest, labels)
            is_small = (shape.positions < longest) | (shape.rows * shape.positions < total)
            if not is_small.any():
                seat = pack(picks, shape)
                is_small = _largest(seat.row, picks.step) >= shape.rows
            if not is_small.any():
                return Fit(shape, seat, np.zeros_like(rungs))
            rungs += is_small

    def _find_long_rows(self, rung: int, longest: int, labels: int) -> Shape:
        seconds, devices = next(itertools.islice(self._step_seconds(), rung, None)), self.devices
        is_short = longest <= _MOST_OF_ROW * self._positions(_ROW_SECONDS)
        row_seconds = _ROW_SECONDS if is_short else _LONG_ROW_SECONDS
        if devices > 1:  # Up to half as long again, so that no device gets a sliver.
            row_seconds *= 1.5
        rows = self._divisible(math.ceil(seconds / row_seconds))
        # Fewer and longer rows for a long utterance, which would else climb the ladder far.
        while not is_short and rows > devices and self._positions(seconds / rows) < longest:
            rows -= devices
        positions, slots = self._aligned(self._positions(seconds / rows)), math.ceil(seconds / rows)
        return Shape(rows, positions, slots, self._label_room(positions, labels))

    def _step_seconds(self) -> Iterator[float]:
        """The sizes of packed steps."""
        # Closer together towards a full batch, where most of the work is.
        full = (1 + _PACKING_SLACK) * self._batch_size
        yield from (full * (rung / self._rungs) ** 1.5 for rung in range(1, self._rungs))
        growth = 1 + _GROWTH_PAST_FULL / self._rungs
        yield from (full * growth**power for power in itertools.count())

    # Single sizes

    def _lengths(self) -> Iterator[float]:
        """Seconds in even ratios, from the 1 s of a command. The coarsest has one for all words."""
        per_doubling = round(self._rungs * math.log10(2))
        if per_doubling < 2:
            return (2 ** (rung + 0.5) for rung in itertools.count())
        return itertools.chain([0.5], (2 ** (rung / per_doubling) for rung in itertools.count()))

    def _find_row_length(self, longest: int) -> int:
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

    def _divisible(self, rows: Any) -> Any:
        return rows + -rows % self.devices

    def _find_label_room(self, positions: int, most_labels: int) -> int:
        front_end = self.model.front_end
        seconds = positions * front_end.stride / front_end.frames_per_second
        if self._positions(1) == self._positions(2):
            seconds = 1  # Whisper's rows say nothing of the speech in them.
        room = math.ceil(self.model.labels_per_second * seconds)
        while room < most_labels:  # Quicker speech than is usual.
            room *= 2
        return bisect.bisect_left(
            range(1, room + 1),
            True,
            key=lambda n: not self.model.can_learn(np.arange(n), positions),
        )

    def _aligned(self, positions: int) -> int:
        """A public model's front end may allow only some lengths, so its rows stay as they are."""
        return positions + -positions % _ALIGNMENT if self.model.packs_rows else positions

    def _count_positions(self, seconds: float) -> int:
        front_end = self.model.front_end
        frames = front_end.frame_count(int(seconds * SAMPLE_RATE))
        return int(position_count(frames, front_end.stride))


def either(is_first: np.ndarray, picks: Picks, first: Fitting, second: Fitting) -> Fit:
    """Fits some of the picks in one way, and the others in another."""
    if is_first.all():
        return first(picks)
    if not is_first.any():
        return second(picks)

    def merged(of_first: np.ndarray, of_second: np.ndarray) -> np.ndarray:
        both = np.empty(len(is_first), of_first.dtype)
        both[is_first], both[~is_first] = of_first, of_second
        return both

    return jax.tree.map(merged, first(take(picks, is_first)), second(take(picks, ~is_first)))


def _shapes(shape_for: Callable[..., Shape], *needs: np.ndarray) -> Shapes:
    return Shapes(*ragged.for_each(shape_for, *needs).T)


def _largest(values: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """For each value, the largest of those with the same `unit`."""
    counts = ragged.run_lengths(unit)
    return np.repeat(ragged.maxima(values, counts), counts)
