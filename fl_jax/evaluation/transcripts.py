"""A model's transcripts of a split, and their scores: in all, by speaker and by group."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.readers.formats.tables import column_name
from fl_jax.data_prep.speakers.facts import usual_name
from fl_jax.errors import UsageError
from fl_jax.runs.files import to_json, write_whole
from fl_jax.runs.folder import read_hypotheses
from fl_jax.runs.seals import seal
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.speech.scores.error_rates import error_rates
from fl_jax.speech.scores.normalizers import Normalizer
from fl_jax.speech.scores.speaker_errors import FEW_SPEAKERS, SpeakerErrors

Row = dict[str, Any]
Groups = dict[str, list[str]]

_SPEECH, _UNKNOWN = "speech", "unknown"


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
                    "reference": normalizer.apply(utterances.written(index).transcript),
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

    def save(self, path: Path, inputs: str | None = None) -> Path:
        """Under the `inputs` of their decoding, the hypotheses can be found again."""
        write_whole(path, "".join(to_json(row) + "\n" for row in self.rows))
        seal(path, inputs, [row["raw_hypothesis"] for row in self.rows])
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
            groups = {label: self._of_group(own) for label, own in self.groups(by).items()}
            found |= {"by": by, "groups": groups}
        return found

    @functools.cached_property
    def speaker_errors(self) -> SpeakerErrors:
        each = self._scores_by_speaker
        errors, words = (
            np.array([x[key] for x in each.values()]) for key in ("word_errors", "words")
        )
        return SpeakerErrors(list(each), errors, words, self.normalizer)

    @property
    def facts(self) -> list[str]:
        """What the speakers can be grouped by."""
        if self.rows[0]["seconds"] is None:
            return []
        known = {name for rows in self._by_speaker.values() for name in rows[0]["facts"]}
        return [*sorted(known - {_SPEECH}), _SPEECH]

    def groups(self, by: str) -> Groups:
        """The speakers, by a fact about them or by how much speech they have."""
        name, each = usual_name(column_name(by)), self._by_speaker.items()
        if name not in self.facts:
            raise UsageError(
                f"No speaker of this split has a value for {by!r}. Choose --by from: "
                f"{', '.join(self.facts)}.\nFacts come from the source, when it is prepared."
            )
        if name == _SPEECH:
            return _quarters({speaker: sum(x["seconds"] for x in rows) for speaker, rows in each})
        found = collections.defaultdict(list)
        for speaker, rows in each:
            found[rows[0]["facts"].get(name, _UNKNOWN)].append(speaker)
        return dict(sorted(found.items(), key=lambda group: (group[0] == _UNKNOWN, group[0])))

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
    return error_rates(references, hypotheses)


def _quarters(seconds: dict[str, float]) -> Groups:
    """The bounds are rounded, so speakers with all but equal amounts stay together."""
    quartiles = np.quantile(list(seconds.values()), [0.25, 0.5, 0.75], method="lower")
    bounds = sorted({float(f"{bound:.2g}") for bound in quartiles})
    between = (f"{low:g} to {high:g} s" for low, high in itertools.pairwise(bounds))
    labels = [f"up to {bounds[0]:g} s", *between, f"over {bounds[-1]:g} s"]
    found: Groups = {label: [] for label in labels}
    for speaker, own in seconds.items():
        found[labels[np.searchsorted(bounds, round(own, 6))]].append(speaker)
    return {label: speakers for label, speakers in found.items() if speakers}
