"""Scores a model on a split."""

import collections
import dataclasses
import functools
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.text import spell
from fl_jax.models.pretrained.pretrained_model import PretrainedModel
from fl_jax.runs.files import read_lines, to_json, write_whole
from fl_jax.speech.error_rates import Errors
from fl_jax.training.decoding import Decoder

_KEYS = ("speaker", "reference", "hypothesis")


@dataclasses.dataclass(frozen=True)
class Transcripts:
    """What a model heard in every utterance of a split, in the split's order."""

    speakers: list[str]
    references: list[str]
    hypotheses: list[str]
    ids: list[str | None]  # Runs of older formats have none.

    @classmethod
    def of(
        cls, utterances: Utterances, decoder: Decoder, params: PyTree, corpus: dict[str, Any]
    ) -> "Transcripts":
        """A pretrained model's text passes through the rules that made the references.

        Args:
          corpus: Its report.
        """
        front_end = decoder.model.front_end
        frames = front_end.frame_count(utterances.samples).tolist()
        heard = decoder(params, frames, functools.partial(utterances.features, front_end))
        if isinstance(decoder.model, PretrainedModel):
            heard = [spell(text, corpus["alphabet"], corpus["language"]) for text in heard]
        return cls(
            [utterances.speakers[speaker] for speaker in utterances.speaker_index],
            [utterances.text(index) for index in range(len(utterances))],
            heard,
            [utterances.id(index) for index in range(len(utterances))],
        )

    @classmethod
    def load(cls, path: Path) -> "Transcripts":
        rows = read_lines(path, *_KEYS)
        speakers, references, hypotheses = ([row[key] for row in rows] for key in _KEYS)
        return cls(speakers, references, hypotheses, [row.get("id") for row in rows])

    def scores(self) -> dict[str, Any]:
        return Errors.count(self.references, self.hypotheses).summary()

    def scores_by_speaker(self) -> dict[str, dict[str, Any]]:
        pairs = collections.defaultdict(list)
        for row in self.rows():
            pairs[row["speaker"]].append((row["reference"], row["hypothesis"]))
        return {s: Errors.count(*zip(*pairs[s], strict=True)).summary() for s in sorted(pairs)}

    def save(self, path: Path) -> Path:
        write_whole(path, "".join(to_json(row) + "\n" for row in self.rows()))
        return path

    def rows(self) -> list[dict[str, Any]]:
        columns = zip(self.ids, self.speakers, self.references, self.hypotheses, strict=True)
        return [dict(zip(("id", *_KEYS), row, strict=True)) for row in columns]
