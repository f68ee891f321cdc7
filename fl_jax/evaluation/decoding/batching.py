"""Applies a model to utterances, one to a row, on this process's devices."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from fl_jax.execution.placement import Placement
from fl_jax.execution.replicas import on_each_replica
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.front_end import position_count

FeatureReader = Callable[[list[int]], dict[int, np.ndarray]]

# A CPU pays for every position, and an accelerator mostly for compiling.
_LENGTHS_IN_A_DOUBLING_ON_CPU = 8
_PRIVATE_LENGTHS_ON_CPU = 4  # Each is compiled, however little it is used.
# The `step_operations` whose forward pass takes a CPU about as long as compiling another shape.
_OPERATIONS_FOR_A_SHAPE = 6e11


class _Piece(NamedTuple):
    utterance: int
    start: int
    end: int
    length: int  # Of its row.
    kept: slice  # Of its output.
    is_last: bool


class RowMapper:
    """Rows are padded to a fixed ladder of lengths, which bounds the compilations.

    Args:
      is_private: An utterance's shape follows its own length alone, and so does its rounding.
        Otherwise shapes that would be little used give way to larger ones.
    """

    def __init__(
        self,
        function: Callable[[PyTree, Batch], Array],
        model: SpeechModel,
        placement: Placement,
        *,
        is_private: bool = False,
    ) -> None:
        self._front_end, self._lengths = model.front_end, model.row_lengths
        self._local, self._is_private = placement.local, is_private
        self._operations = functools.cache(functools.partial(model.step_operations, 1))
        on_cpu = _PRIVATE_LENGTHS_ON_CPU if is_private else _LENGTHS_IN_A_DOUBLING_ON_CPU
        self._rungs = on_cpu if placement.performance.many_lengths else 1
        self._used: set[int] = set()
        self._function = self._local.jit(on_each_replica(function, self._local))
        factor = placement.performance.rows_factor
        self._positions_at_once = factor * self._lengths.at_once_on_cpu

    def __call__(
        self,
        params: PyTree,
        frames: Mapping[int, int],
        read: FeatureReader,
        targets: Mapping[int, np.ndarray] | None = None,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each utterance with its rows' outputs end to end, in any order, given their lengths.

        `targets` become the batches' labels. They are for utterances that fit one row.
        """
        rows, targets = collections.defaultdict(list), targets or {}
        longest = max(map(len, targets.values()), default=0)
        features: dict[int, np.ndarray] = {}
        for shape, group in self._batches(frames):
            # A long recording spans many groups, and is read for the first of them alone.
            wanted = dict.fromkeys(piece.utterance for piece in group)
            features = {index: features[index] for index in wanted if index in features}
            features |= read([index for index in wanted if index not in features])
            inputs = [features[x.utterance][x.start : x.end] for x in group]
            labels = [targets.get(x.utterance, ()) for x in group]
            batch = Batch.of_rows(inputs, labels, shape._replace(labels=longest), self._front_end)
            outputs = self._outputs(params, batch)
            for piece, output in zip(group, outputs, strict=False):
                rows[piece.utterance].append(output[piece.kept])
                if piece.is_last:
                    yield piece.utterance, np.concatenate(rows.pop(piece.utterance))

    def _outputs(self, params: PyTree, batch: Batch) -> np.ndarray:
        replicas = self._local.replicas
        dealt = jax.tree.map(lambda x: x.reshape(replicas, len(x) // replicas, *x.shape[1:]), batch)
        outputs = np.asarray(self._function(params, self._local.shard(dealt)))
        return outputs.reshape(len(batch.frames), *outputs.shape[2:])

    def _batches(self, frames: Mapping[int, int]) -> Iterator[tuple[Shape, list[_Piece]]]:
        """Longest first, so that the spare rows of a batch can take the next pieces for nothing."""
        pieces = [piece for item in frames.items() for piece in self._pieces(*item)]
        queue = collections.deque(sorted(pieces, key=lambda piece: -piece.length))
        lengths = self._worthwhile(collections.Counter(piece.length for piece in pieces))
        while queue:
            length = min(x for x in lengths if x >= queue[0].length)
            shape = self._shape(length, len(pieces))
            group = [queue.popleft() for _ in range(min(shape.rows, len(queue)))]
            while self._is_private and group[-1].length < length:
                queue.appendleft(group.pop())
            yield shape, group

    def _worthwhile(self, counts: Mapping[int, int]) -> set[int]:
        """Of the lengths, those that have been compiled, and those that would repay it."""
        if self._is_private or not self._local.performance.many_lengths:
            return set(counts)
        self._used.add(min(_power_of_two(max(counts, default=1)), self._lengths.longest))

        def saving(length: int) -> float:
            shorter = max((x for x in self._used if x < length), default=0)
            longer = min(x for x in self._used if x >= length)
            served = sum(count for x, count in counts.items() if shorter < x <= length)
            return served * (self._operations(longer) - self._operations(length))

        while counts and saving(best := max(counts, key=saving)) > _OPERATIONS_FOR_A_SHAPE:
            self._used.add(best)
        return self._used

    def _pieces(self, index: int, frames: int) -> Iterator[_Piece]:
        """All of one length, so that they stay in order when pieces are sorted by it."""
        stride, (shortest, longest, _, overlap) = self._front_end.stride, self._lengths
        total = position_count(frames, stride)
        count = 1 if total <= longest else -(-total // (longest - 2 * overlap))
        own = -(-total // count)
        covered = min(own + 2 * overlap, total)
        rung = max(_power_of_two(covered) // 2 // self._rungs, 1)
        length = min(max(-(-covered // rung) * rung, shortest), longest)
        for first in range(0, total, own):
            start, end = min(max(first - overlap, 0), total - covered), min(first + own, total)
            kept = slice(first - start, end - start) if overlap else slice(None)
            span = start * stride, min((start + covered) * stride, frames)
            yield _Piece(index, *span, length, kept, is_last=end == total)

    def _shape(self, length: int, pieces: int) -> Shape:
        devices, rows = self._local.size, max(self._positions_at_once // length, 1)
        if not self._is_private:
            rows = min(rows, _power_of_two(-(-pieces // devices)))
        return Shape(devices * rows, length, slots=1, labels=0)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
