"""Scores a model on a split."""

import collections
import dataclasses
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.speech.error_rates import Errors
from fl_jax.training.decoding import Decoder
from fl_jax.training.run_folder import to_json, write_whole


@dataclasses.dataclass(frozen=True)
class Transcripts:
    """What a model heard in every utterance of a split, in the split's order."""

    speakers: list[str]
    references: list[str]
    hypotheses: list[str]

    @classmethod
    def of(cls, utterances: Utterances, decoder: Decoder, params: PyTree) -> "Transcripts":
        return cls(
            [utterances.speakers[speaker] for speaker in utterances.speaker_index],
            [utterances.text(index) for index in range(len(utterances))],
            decoder(params, utterances.frames.tolist(), utterances.features),
        )

    def scores(self) -> dict[str, Any]:
        return Errors.count(self.references, self.hypotheses).summary()

    def scores_by_speaker(self) -> dict[str, dict[str, Any]]:
        pairs = collections.defaultdict(list)
        for speaker, *pair in self._rows():
            pairs[speaker].append(pair)
        return {s: Errors.count(*zip(*pairs[s], strict=True)).summary() for s in sorted(pairs)}

    def save(self, path: Path) -> Path:
        keys = ("speaker", "reference", "hypothesis")
        lines = (to_json(dict(zip(keys, row, strict=True))) + "\n" for row in self._rows())
        write_whole(path, "".join(lines))
        return path

    def _rows(self) -> list[tuple[str, str, str]]:
        return list(zip(self.speakers, self.references, self.hypotheses, strict=True))
