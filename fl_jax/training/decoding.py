"""Transcribes utterances on every device."""

import collections
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import PyTree

from fl_jax.federated.placement import Placement
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import position_count

# Attention's memory grows with the square of a row, so audio past 61 s is decoded in pieces.
_LONGEST_ROW = 2048
_SHORTEST_ROW = 64

FeatureReader = Callable[[list[int]], dict[int, np.ndarray]]


class Decoder:
    """Greedy decoding. Rows are padded to a power of two, which bounds the compilations."""

    def __init__(self, model: SpeechModel, placement: Placement) -> None:
        self._model, self.front_end = model, model.front_end
        self._placement, self._local = placement, placement.local
        self._best_tokens = self._local.jit(self._local.on_each_device(model.best_tokens))
        self._positions = 2048 if placement.is_cpu else 16_384

    def __call__(self, params: PyTree, frames: Sequence[int], read: FeatureReader) -> list[str]:
        """A transcript for every utterance, given their lengths and a reader of their features."""
        own = self._placement.own_share(range(len(frames)))
        params = self._placement.local_copy(params)
        heard = self._transcribe(params, {i: int(frames[i]) for i in own}, read)
        shares = self._placement.gather(heard)
        return [shares[i % len(shares)][i // len(shares)] for i in range(len(frames))]

    def _transcribe(self, params: PyTree, frames: dict[int, int], read: FeatureReader) -> list[str]:
        by_length, stride = collections.defaultdict(list), self.front_end.stride
        for index, count in frames.items():
            pieces = -(-position_count(count, stride) // _LONGEST_ROW)
            positions = -(-position_count(count, stride) // pieces)
            length = max(1 << (positions - 1).bit_length(), _SHORTEST_ROW)
            for start in range(0, count, positions * stride):
                by_length[length].append((index, slice(start, start + positions * stride)))

        best: dict[int, list[np.ndarray]] = {index: [] for index in frames}
        for length, pieces_of_length in by_length.items():
            shape = Shape(self._local.size * (self._positions // length), length, 1, 0)
            for first in range(0, len(pieces_of_length), shape.rows):
                group = pieces_of_length[first : first + shape.rows]
                features = read([index for index, _ in group])
                rows = self._decode(params, [features[i][part] for i, part in group], shape)
                for (index, _), tokens in zip(group, rows, strict=True):
                    best[index].append(tokens)
        return [self._model.transcript(np.concatenate(parts)) for parts in best.values()]

    def _decode(self, params: PyTree, rows: list[np.ndarray], shape: Shape) -> list[np.ndarray]:
        batch, stride = Batch.empty((), shape, self.front_end), self.front_end.stride
        for row, features in enumerate(rows):
            batch.fill((row,), [(features, np.zeros(0, np.int32), 0)], stride)
        tokens = np.asarray(self._best_tokens(params, self._local.shard(batch)))
        return [tokens[row, : position_count(len(x), stride)] for row, x in enumerate(rows)]
