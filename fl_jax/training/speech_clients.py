"""A corpus as clients, with decoding and scoring, for a user's own speech model."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fl_jax.checks import require_positive
from fl_jax.data.corpus import read_report
from fl_jax.data.recordings import twins_in
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.speakers.split_people import proofs_of_split_people
from fl_jax.evaluation.given_hypotheses import in_order_of
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.paths import local_path
from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.runs.corpora import signs_of_split
from fl_jax.runs.scored_data import ScoredData
from fl_jax.speech import ctc
from fl_jax.speech.batch import NO_LABEL
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.speech.features.log_mel import LogMel
from fl_jax.speech.scores.normalizers import STANDARD, normalizer_for
from fl_jax.speech.tokenizer import Characters

log = logging.getLogger(__name__)

_FRONT_END = LogMel(stride=1)
_MOST_CHARACTERS_PER_SECOND = 30
_CACHE_BYTES = 2**30


class SpeechClients(Sequence[dict[str, Any]]):
    """The speakers of a prepared split, for `ClientData`. Audio is read when it is needed.

    A client is a dict of arrays, with a row for each of their utterances:

    - "features": log-mels [utterances, 100 × seconds, 80], padded with zeros, which
      `np.asarray` computes;
    - "frames": how many of those are real;
    - "labels": the characters as tokens, for `ctc_loss`.

    Args:
      folder: What `fl-jax prepare` wrote.
      split: Such as "train".
      seconds: The length to which all utterances are padded. A longer one is left out, and `score`
        counts all of its words as missed. It is a setting, so that no speaker's data sets the
        shapes of another's.

    Attributes:
      speakers: The clients' names.
      ids: Those of the utterances, for each row of each client in order.
      tokens: How many logits a model must give at each position. Token 0 is the blank.
      doubt: Why the speakers may not be distinct people, if so. A round with noise refuses them.
    """

    def __init__(self, folder: str | Path, split: str, *, seconds: float) -> None:
        require_positive("seconds", seconds)
        folder = local_path(folder).resolve()
        report, utterances = read_report(folder), Utterances.open(folder, [split])
        self._utterances = utterances = utterances.for_scoring(split)
        utterances.cache_room = _CACHE_BYTES
        self._corpus, self._report, self._split = folder.name, report, split
        self._tokenizer = Characters(report["alphabet"])
        self._frames = math.ceil(seconds * _FRONT_END.frames_per_second)
        self._labels = math.ceil(seconds * _MOST_CHARACTERS_PER_SECOND) + 2
        self.speakers, self.tokens = utterances.speakers, self._tokenizer.size

        fits = utterances.samples <= seconds * SAMPLE_RATE
        fits &= utterances.text_lengths + 2 <= self._labels
        self._own: list[list[int]] = [[] for _ in self.speakers]
        for index in np.flatnonzero(fits).tolist():
            self._own[utterances.speaker_index[index]].append(index)
        self.ids = [utterances.id(index) for own in self._own for index in own]
        if left_out := np.count_nonzero(~fits):
            log.warning("%d utterances are too long for seconds=%g.", left_out, seconds)
        self.doubt = None
        if split in report["splits_without_speakers"]:
            self.doubt = Reason.UNNAMED
        elif signs_of_split(report, utterances) or proofs_of_split_people(
            report, self.speakers, twins_in(folder, [split])
        ):
            self.doubt = Reason.LOOKS_SPLIT

    def __len__(self) -> int:
        return len(self.speakers)

    def __getitem__(self, client: Any) -> Any:
        if isinstance(client, slice):
            return [self[index] for index in range(len(self))[client]]
        own = self._own[client]
        labels = np.full((len(own), self._labels), NO_LABEL, np.int32)
        for row, index in zip(labels, own, strict=True):
            tokens = self._tokenizer.encode(self._utterances.text(index))
            row[: len(tokens)] = tokens
        return {
            "features": _Features(self._utterances, own, self._frames),
            "frames": _FRONT_END.frame_count(self._utterances.samples[own]).astype(np.int32),
            "labels": labels,
        }

    def decode(self, logits: ArrayLike, lengths: ArrayLike) -> list[str]:
        """Greedy CTC decoding of [utterances, positions, tokens], up to each one's length."""
        rows = zip(np.argmax(logits, axis=-1), np.asarray(lengths), strict=True)
        return [self._tokenizer.decode(ctc.collapse(best[:length], 0)) for best, length in rows]

    def score(
        self,
        hypotheses: Sequence[str] | Mapping[str, str],
        by: str | None = None,
        *,
        normalizer: str = STANDARD,
    ) -> dict[str, Any]:
        """As `evaluate` scores. There is a hypothesis for each of `ids`: in order, or in a dict."""
        if not isinstance(hypotheses, Mapping):
            if isinstance(hypotheses, str) or len(hypotheses) != len(self.ids):
                given = "one string" if isinstance(hypotheses, str) else len(hypotheses)
                raise ValueError(f"there are {len(self.ids)} utterances, but {given} hypotheses")
            hypotheses = dict(zip(self.ids, hypotheses, strict=True))
        every_id = list(map(self._utterances.id, range(len(self._utterances))))
        too_long = dict.fromkeys(set(every_id).difference(self.ids), "")
        each = in_order_of(every_id, (too_long | dict(hypotheses)).items(), "The hypotheses")
        rules = normalizer_for(self._report, normalizer)
        data = ScoredData(self._corpus, self._report["fingerprint"], self._split, rules.name)
        scores = Transcripts.of(self._utterances, each, rules).detailed_scores(by)
        return dataclasses.asdict(data) | scores


class _Features:
    """An array that is computed when NumPy or JAX asks for its values."""

    dtype = np.dtype("float32")

    def __init__(self, utterances: Utterances, indices: list[int], frames: int) -> None:
        self._utterances, self._indices = utterances, indices
        self.shape = (len(indices), frames, _FRONT_END.channels)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, where: Any) -> np.ndarray:
        return np.asarray(self)[where]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        padded = np.zeros(self.shape, dtype or self.dtype)
        found = self._utterances.features(_FRONT_END, self._indices)
        for row, index in zip(padded, self._indices, strict=True):
            row[: len(found[index])] = found[index]
        return padded
