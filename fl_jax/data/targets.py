"""The tokens that a model is to write for each utterance."""

import threading

import numpy as np

from fl_jax import ragged
from fl_jax.data.utterances import Utterances
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.features.front_end import position_count

_UNKNOWN = -1


class Targets:
    """Encodes an utterance when it is first asked for, and keeps its tokens. Any thread may ask.

    Attributes:
      frames, positions: For each utterance, the length of its features and of the model's output.
    """

    def __init__(self, utterances: Utterances, model: SpeechModel, most_tokens: int) -> None:
        self._utterances, self._model, self._most_tokens = utterances, model, most_tokens
        self.frames = model.front_end.frame_count(utterances.samples).astype(int)
        self.positions = position_count(self.frames, model.front_end.stride)
        self._firsts, self._counts = np.full((2, len(utterances)), _UNKNOWN)
        self._tokens, self._used = np.zeros(0, np.int32), 0
        self._lock = threading.Lock()

    def counts(self, indices: np.ndarray) -> np.ndarray:
        """The number of tokens of each. It is 0 for one that cannot be trained on."""
        with self._lock:
            if len(new := np.unique(indices[self._counts[indices] == _UNKNOWN])):
                self._add(new)
        return self._counts[indices]

    def tokens(self, indices: np.ndarray) -> np.ndarray:
        """Those of all these utterances, end to end."""
        counts = self.counts(indices)
        return self._tokens[ragged.ranges(self._firsts[indices], counts)]

    def _add(self, indices: np.ndarray) -> None:
        encoded = [self._encode(index) for index in indices.tolist()]
        counts = np.array(list(map(len, encoded)))
        used = self._used + counts.sum()
        if used > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, used))
        self._tokens[self._used : used] = np.concatenate(encoded)
        self._firsts[indices] = self._used + ragged.starts(counts)
        self._counts[indices], self._used = counts, used

    def _encode(self, index: int) -> np.ndarray:
        tokenizer = self._model.tokenizer
        tokens = tokenizer.encode(text := tokenizer.target(self._utterances.written(index)))
        fits = text and self._model.can_learn(tokens, self.positions[index])
        return tokens if fits and len(tokens) <= self._most_tokens else tokens[:0]
