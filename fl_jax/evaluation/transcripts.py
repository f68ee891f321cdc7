"""Scores a model on a split."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_jax.data.utterances import Utterances
from fl_jax.evaluation.speaker_groups import SpeakerTraits
from fl_jax.runs.files import to_json, write_whole
from fl_jax.runs.folder import read_hypotheses
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.speech.scores.error_rates import Errors
from fl_jax.speech.scores.normalizers import Normalizer
from fl_jax.speech.scores.speaker_errors import FEW_SPEAKERS, SpeakerErrors

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Transcripts:
    """A model's hypothesis for every utterance of a split, in the split's order.

    A row has `id`, `speaker`, the speaker's `facts`, and `seconds` or None where those are unknown.
    Its `reference` and `hypothesis` are as its `normalizer` left them, unlike `raw_hypothesis`.
    """

    rows: list[Row]

    @classmethod
    def of(cls, utterances: Utterances, hypotheses: Sequence[str], normalizer: Normalizer) -> Self:
        facts, rows = utterances.facts(), []
        for index, hypothesis in enumerate(hypotheses):
            speaker = utterances.speakers[utterances.speaker_index[index]]
            rows.append(
                {
                    "id": utterances.id(index),
                    "speaker": speaker,
                    "reference": normalizer.apply(utterances.transcript(index)),
                    "hypothesis": normalizer.apply(hypothesis),
                    "raw_hypothesis": hypothesis,
                    "normalizer": normalizer.name,
                    "seconds": int(utterances.samples[index]) / SAMPLE_RATE,
                    "facts": facts[speaker],
                }
            )
        return cls(rows)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(read_hypotheses(path))

    def save(self, path: Path) -> Path:
        write_whole(path, "".join(to_json(row) + "\n" for row in self.rows))
        return path

    def scores(self) -> dict[str, Any]:
        return _scores(self.rows) | {"normalizer": self.normalizer}

    @property
    def normalizer(self) -> str:
        return self.rows[0]["normalizer"]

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
        errors, words = (
            np.array([x[key] for x in each.values()]) for key in ("word_errors", "words")
        )
        return SpeakerErrors(list(each), errors, words, self.normalizer)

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
