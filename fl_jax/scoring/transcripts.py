"""Scores a model on a split."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.transcripts.text import spell
from fl_jax.models.pretrained.pretrained_model import PretrainedModel
from fl_jax.runs.files import read_lines, to_json, write_whole
from fl_jax.scoring.decoding import Decoder
from fl_jax.scoring.error_rates import Errors
from fl_jax.scoring.speaker_errors import FEW_SPEAKERS, SpeakerErrors
from fl_jax.scoring.speaker_groups import SpeakerTraits
from fl_jax.speech.front_end import SAMPLE_RATE
from fl_jax.upgrade import documents

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Transcripts:
    """What a model heard in every utterance of a split, in the split's order.

    A row has `id`, `speaker`, `reference`, `hypothesis`, the speaker's `facts`, and `seconds` or
    None where those are unknown.
    """

    rows: list[Row]

    @classmethod
    def of(
        cls, utterances: Utterances, decoder: Decoder, params: PyTree, corpus: dict[str, Any]
    ) -> Self:
        """A pretrained model's text passes through the rules that made the references.

        Args:
          corpus: Its report.
        """
        front_end = decoder.model.front_end
        frames = front_end.frame_count(utterances.samples).tolist()
        heard = decoder(params, frames, functools.partial(utterances.features, front_end))
        if isinstance(decoder.model, PretrainedModel):
            heard = [spell(text, corpus["alphabet"], corpus["language"]) for text in heard]
        return cls.beside(utterances, heard)

    @classmethod
    def beside(cls, utterances: Utterances, hypotheses: Sequence[str]) -> Self:
        facts, rows = utterances.facts(), []
        for index, hypothesis in enumerate(hypotheses):
            speaker = utterances.speakers[utterances.speaker_index[index]]
            rows.append(
                {
                    "id": utterances.id(index),
                    "speaker": speaker,
                    "reference": utterances.text(index),
                    "hypothesis": hypothesis,
                    "seconds": int(utterances.samples[index]) / SAMPLE_RATE,
                    "facts": facts[speaker],
                }
            )
        return cls(rows)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(
            list(map(documents.hypothesis, read_lines(path, "speaker", "reference", "hypothesis")))
        )

    def save(self, path: Path) -> Path:
        write_whole(path, "".join(to_json(row) + "\n" for row in self.rows))
        return path

    def scores(self) -> dict[str, Any]:
        return _scores(self.rows)

    def detailed_scores(self, by: str | None = None) -> dict[str, Any]:
        """With an interval, the worst tenth, each speaker, and each group of the fact `by`."""
        found = self.scores() | {
            "interval": self.speaker_errors.interval(),
            "worst_decile_wer": float(self.speaker_errors.worst_decile_wer()),
            "speakers": self._scores_by_speaker,
        }
        if by is not None:
            groups = self.traits.groups(by).items()
            found |= {"by": by, "groups": {label: self._of_group(own) for label, own in groups}}
        return found

    @functools.cached_property
    def speaker_errors(self) -> SpeakerErrors:
        each = self._scores_by_speaker
        errors = np.array([scores["word_errors"] for scores in each.values()])
        return SpeakerErrors(list(each), errors, np.array([x["words"] for x in each.values()]))

    @property
    def has_traits(self) -> bool:
        return self.rows[0]["seconds"] is not None

    @functools.cached_property
    def traits(self) -> SpeakerTraits:
        each = self._by_speaker.items()
        return SpeakerTraits(
            facts={speaker: rows[0]["facts"] for speaker, rows in each},
            seconds={speaker: sum(row["seconds"] for row in rows) for speaker, rows in each},
        )

    def _of_group(self, speakers: list[str]) -> dict[str, Any]:
        return _scores([row for speaker in speakers for row in self._by_speaker[speaker]]) | {
            "interval": self.speaker_errors.only(speakers).interval(),
            "speakers": len(speakers),
            "small": len(speakers) < FEW_SPEAKERS,
        }

    @functools.cached_property
    def _by_speaker(self) -> dict[str, list[Row]]:
        found = collections.defaultdict(list)
        for row in self.rows:
            found[row["speaker"]].append(row)
        return dict(sorted(found.items()))

    @functools.cached_property
    def _scores_by_speaker(self) -> dict[str, dict[str, Any]]:
        return {speaker: _scores(rows) for speaker, rows in self._by_speaker.items()}


def _scores(rows: Sequence[Row]) -> dict[str, Any]:
    references, hypotheses = ([row[key] for row in rows] for key in ("reference", "hypothesis"))
    return Errors.count(references, hypotheses).summary()
