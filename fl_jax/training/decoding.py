"""Transcribes utterances on every device."""

import collections
from collections.abc import Callable, Sequence

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from fl_jax.federated import processes as hosts
from fl_jax.federated.placement import jit_on, on_each_device, own_copy, own_part, shard
from fl_jax.models.ctc_model import SpeechTask
from fl_jax.speech.batch import STRIDE, Batch, Shape, position_count
from fl_jax.speech.ctc import collapse
from fl_jax.speech.tokenizer import Tokenizer

# Attention's memory grows with the square of a row, so audio past 61 s is decoded in pieces.
_LONGEST_ROW = 2048
_SHORTEST_ROW = 64
_POSITIONS_PER_DEVICE = {"cpu": 2048}

FeatureReader = Callable[[list[int]], dict[int, np.ndarray]]


class Decoder:
    """Greedy decoding. Rows are padded to a power of two, which bounds the compilations."""

    def __init__(self, task: SpeechTask, tokenizer: Tokenizer, mesh: Mesh) -> None:
        self._tokenizer, self._whole_mesh, self._mesh = tokenizer, mesh, own_part(mesh)
        self._best_tokens = jit_on(self._mesh, on_each_device(task.best_tokens, self._mesh))
        self._positions = _POSITIONS_PER_DEVICE.get(mesh.local_devices[0].platform, 16_384)

    def __call__(self, params: PyTree, frames: Sequence[int], read: FeatureReader) -> list[str]:
        """A transcript for every utterance, given their lengths and a reader of their features."""
        own = hosts.own_share(range(len(frames)))
        params = own_copy(params, self._whole_mesh)
        shares = hosts.gather(self._transcribe(params, {i: int(frames[i]) for i in own}, read))
        return [shares[i % len(shares)][i // len(shares)] for i in range(len(frames))]

    def _transcribe(self, params: PyTree, frames: dict[int, int], read: FeatureReader) -> list[str]:
        by_length = collections.defaultdict(list)
        for index, count in frames.items():
            pieces = -(-position_count(count) // _LONGEST_ROW)
            positions = -(-position_count(count) // pieces)
            length = max(1 << (positions - 1).bit_length(), _SHORTEST_ROW)
            for start in range(0, count, positions * STRIDE):
                by_length[length].append((index, slice(start, start + positions * STRIDE)))

        best: dict[int, list[np.ndarray]] = {index: [] for index in frames}
        for length, pieces_of_length in by_length.items():
            shape = Shape(self._mesh.size * (self._positions // length), length, 1, 0)
            for first in range(0, len(pieces_of_length), shape.rows):
                group = pieces_of_length[first : first + shape.rows]
                features = read([index for index, _ in group])
                rows = self._decode(params, [features[i][part] for i, part in group], shape)
                for (index, _), tokens in zip(group, rows, strict=True):
                    best[index].append(tokens)
        return [self._tokenizer.decode(collapse(np.concatenate(parts))) for parts in best.values()]

    def _decode(self, params: PyTree, rows: list[np.ndarray], shape: Shape) -> list[np.ndarray]:
        batch = Batch.empty((), shape)
        for row, features in enumerate(rows):
            batch.fill((row,), [(features, np.zeros(0, np.int32), 0)])
        tokens = np.asarray(self._best_tokens(params, shard(batch, self._mesh)))
        return [tokens[row, : position_count(len(features))] for row, features in enumerate(rows)]
