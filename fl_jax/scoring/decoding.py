"""Transcribes utterances on every device."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import PyTree

from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel
from fl_jax.scoring.batching import FeatureReader, RowMapper


class Decoder:
    """Greedy decoding."""

    def __init__(self, model: SpeechModel, placement: Placement) -> None:
        self.model, self._placement = model, placement
        self._best_tokens = RowMapper(model.best_tokens, model, placement)

    def __call__(self, params: PyTree, frames: Sequence[int], read: FeatureReader) -> list[str]:
        """A transcript for every utterance, given their lengths and a reader of their features."""
        own = {i: int(frames[i]) for i in self._placement.own_share(range(len(frames)))}
        heard = {
            index: self.model.transcript(np.concatenate([row.output for row in rows]))
            for index, rows in self._best_tokens(self._placement.local_copy(params), own, read)
        }
        shares = self._placement.gather([heard[index] for index in own])
        return [shares[i % len(shares)][i // len(shares)] for i in range(len(frames))]
