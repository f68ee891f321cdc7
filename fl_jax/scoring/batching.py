"""Applies a model to utterances, one to a row, on this process's devices."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, PyTree

from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import position_count

FeatureReader = Callable[[list[int]], dict[int, np.ndarray]]

_ACCELERATOR_OVER_CPU = 8
# With this many batches of one length, it pays to compile for their longest row exactly.
_MANY_BATCHES = 16


class Row(NamedTuple):
    """What came of one piece of an utterance, and the positions that the piece took."""

    output: np.ndarray
    positions: int


class _Piece(NamedTuple):
    utterance: int
    start: int
    end: int


class RowMapper:
    """Rows and their number are padded to powers of two, which bounds the compilations."""

    def __init__(
        self, function: Callable[[PyTree, Batch], Array], model: SpeechModel, placement: Placement
    ) -> None:
        self._front_end, self._lengths = model.front_end, model.row_lengths
        self._local = placement.local
        self._function = self._local.jit(self._local.on_each_device(function))
        factor = 1 if placement.is_cpu else _ACCELERATOR_OVER_CPU
        self._positions_at_once = factor * self._lengths.at_once_on_cpu

    def __call__(
        self, params: PyTree, frames: Mapping[int, int], read: FeatureReader
    ) -> Iterator[tuple[int, list[Row]]]:
        """Each utterance with its rows, in any order, given the utterances' lengths."""
        rows = collections.defaultdict(list)
        features: dict[int, np.ndarray] = {}
        for length, pieces in self._pieces_by_length(frames).items():
            shape = self._shape(length, pieces)
            for first in range(0, len(pieces), shape.rows):
                group = pieces[first : first + shape.rows]
                # A long recording spans many groups, and is read for the first of them alone.
                wanted = dict.fromkeys(piece.utterance for piece in group)
                features = {index: features[index] for index in wanted if index in features}
                features |= read([index for index in wanted if index not in features])
                outputs = self._apply(params, group, shape, features)
                for piece, output in zip(group, outputs, strict=False):
                    rows[piece.utterance].append(Row(output, self._positions(piece)))
                    if piece.end == frames[piece.utterance]:
                        yield piece.utterance, rows.pop(piece.utterance)

    def _pieces_by_length(self, frames: Mapping[int, int]) -> dict[int, list[_Piece]]:
        by_length, stride = collections.defaultdict(list), self._front_end.stride
        shortest, longest = self._lengths.shortest, self._lengths.longest
        for index, count in frames.items():
            pieces = -(-position_count(count, stride) // longest)
            positions = -(-position_count(count, stride) // pieces)
            length = min(max(_power_of_two(positions), shortest), longest)
            for start in range(0, count, positions * stride):
                by_length[length].append(
                    _Piece(index, start, min(start + positions * stride, count))
                )
        return by_length

    def _shape(self, length: int, pieces: list[_Piece]) -> Shape:
        devices = self._local.size
        needed, room = -(-len(pieces) // devices), max(self._positions_at_once // length, 1)
        if needed >= _MANY_BATCHES * room:
            length = max(map(self._positions, pieces))
        return Shape(devices * min(_power_of_two(needed), room), length, slots=1, labels=0)

    def _apply(
        self, params: PyTree, pieces: list[_Piece], shape: Shape, features: Mapping[int, np.ndarray]
    ) -> np.ndarray:
        batch, no_targets = Batch.empty((), shape, self._front_end), np.zeros(0, np.int32)
        for row, (utterance, start, end) in enumerate(pieces):
            content = (features[utterance][start:end], no_targets, 0)
            batch.fill((row,), [content], self._front_end.stride)
        return np.asarray(self._function(params, self._local.shard(batch)))

    def _positions(self, piece: _Piece) -> int:
        return position_count(piece.end - piece.start, self._front_end.stride)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
