"""The runs that a report shows, grouped so that only their seeds differ."""

import collections
import dataclasses
import functools
import json
import logging
import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.evaluation.reports import wording
from fl_jax.evaluation.reports.tables import EXTRAPOLATED, describe
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.privacy.accounting.statement import with_choice
from fl_jax.runs.files import DamagedFile, read_json, read_lines
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.resuming import defining_settings
from fl_jax.runs.scored_data import ScoredData
from fl_jax.runs.stored_run import StoredRun
from fl_jax.speech.scores.speaker_errors import SpeakerErrors, mean_errors

log = logging.getLogger(__name__)

# What a run counts as that diverged, and so has no scores.
DIVERGED_WER = 100.0

_MOST_LABELS = 4


class Run(StoredRun):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.metrics = list(map(self._comparable, self.folder.read_metrics()))
        self.summary = self.folder.read_summary()
        self.diverged = not self.summary and self.folder.divergence.exists()

    def _comparable(self, line: dict[str, Any]) -> dict[str, Any]:
        """Without a dev score that another normalizer gave, before the run was scored again."""
        if line.get("dev_normalizer") == self.normalizer:
            return line
        return {key: value for key, value in line.items() if not key.startswith("dev_")}

    @property
    def bytes_sent(self) -> int | None:
        """By all clients, in all rounds. Earlier versions did not log it."""
        if self.config.mode == "central" or not all("bytes_sent" in x for x in self.metrics):
            return None
        return sum(line["bytes_sent"] for line in self.metrics)

    @property
    def dev_data(self) -> ScoredData | None:
        return self.scored_data(self.config.splits.dev) if self.config.splits.dev else None

    @property
    def test_data(self) -> ScoredData:
        return self.scored_data(self.config.splits.test)

    @property
    def spent(self) -> Ledger:
        """A run that diverged has taken a round, though it may have written none."""
        return self.ledger.through(1) if self.diverged and not self.ledger.rounds else self.ledger

    @functools.cached_property
    def guarantee(self) -> dict[str, Any]:
        """While the run goes on, that of its last round: the page must not fall behind it."""
        ledger = self.spent
        if not self.summary and self.folder.is_claimed():
            ledger = ledger.through(self.config.rounds)
        if not ledger.rounds_counted:
            raise UsageError(f"{self.folder.path} has not taken a round yet.")
        return ledger.summary(self.config.extrapolate)

    @functools.cached_property
    def attack(self) -> dict[str, Any] | None:
        """Not one on weights that the run has since left behind."""
        found = self.folder.read_attack()
        return found if found and found["round"] == self.folder.last_logged_round() else None

    @property
    def settings(self) -> dict[str, Any]:
        corpus = self.record["corpus"]["fingerprint"][:8]
        own = {"rounds": self.config.rounds, "corpus": corpus, "normalizer": self.normalizer}
        return {k: v for k, v in defining_settings(self.config).items() if k != "seed"} | own

    @functools.cached_property
    def transcripts(self) -> Transcripts | None:
        path = self.folder.hypotheses / f"{self.config.splits.test}.jsonl"
        if not (self.summary and path.exists()):
            return None
        transcripts = Transcripts.load(path)
        if (
            len(transcripts.rows) != self.summary["test"]["utterances"]
            or transcripts.normalizer != self.normalizer
        ):
            log.warning("%s", DamagedFile(path, "`fl-jax evaluate` writes it again."))
            return None
        return transcripts


@dataclasses.dataclass(eq=False)
class Group:
    """Runs with the same settings.

    Attributes:
      section: A study's stage, or else the mode.
      labels: What tells this group from the others.
      tuned: Keys that dev chose, in which groups may differ and still be compared.
      source: Its study and stage, where the report has several.
      differences: Outside a study, every setting that tells it from the others.
    """

    runs: list[Run]
    section: str
    labels: dict[str, str]
    tuned: Sequence[str] = ()
    in_study: bool = False
    source: str = ""
    differences: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return ": ".join(filter(None, (self.source, describe(self.labels)))) or self.section

    @property
    def words(self) -> str:
        """Its name, for a figure."""
        parts = (wording.name(self.source), wording.settings(self.labels))
        return ": ".join(filter(None, parts)) or wording.name(self.section)

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def privacy(self) -> dict[str, Any]:
        """Of the run that has spent the most, with what a study's choice of it cost."""

        def spent(own: dict[str, Any]) -> list[float]:
            both = (with_choice(own)["epsilon"], own["epsilon"])
            return [math.inf if epsilon is None else epsilon for epsilon in both]

        return max((run.guarantee for run in self.runs), key=spent)

    @property
    def as_chosen(self) -> dict[str, Any]:
        return with_choice(self.privacy)

    @functools.cached_property
    def wers(self) -> np.ndarray:
        scored = [run.summary["test"]["wer"] for run in self.runs if run.summary]
        return np.array(scored + [DIVERGED_WER for run in self.runs if run.diverged])

    @property
    def test_data(self) -> ScoredData:
        return self.runs[0].test_data

    @functools.cached_property
    def errors(self) -> SpeakerErrors | None:
        """Each test speaker's, as a mean over seeds."""
        each = [run.transcripts.speaker_errors for run in self.runs if run.transcripts]
        return mean_errors(each, sum(run.diverged for run in self.runs))

    @property
    def bytes_sent(self) -> float | None:
        """As a mean over the seeds that finished."""
        each = [run.bytes_sent for run in self.runs if run.summary]
        return float(np.mean([x for x in each if x])) if each and all(each) else None

    @property
    def spread(self) -> float:
        return self.wers.std(ddof=1) if len(self.wers) > 1 else 0.0

    @functools.cached_property
    def layers(self) -> dict[str, np.ma.MaskedArray]:
        """{figure: its mean over seeds and rounds in each of `layer_names`}"""
        rows = [[line[name] for name in self.layer_names] for line in self._diagnostics]
        return {
            figure: np.ma.masked_invalid(
                np.array([[layer[figure] for layer in row] for row in rows], float)
            ).mean(axis=0)
            for figure in (rows[0][0] if rows else ())
        }

    @property
    def layer_names(self) -> list[str]:
        return list(self._diagnostics[0]) if self._diagnostics else []

    @functools.cached_property
    def _diagnostics(self) -> list[dict[str, Any]]:
        return [
            line["layers"]
            for run in self.runs
            for line in read_lines(run.folder.diagnostics, "layers")
        ]

    def starting_wer(self) -> float | None:
        """The starting models' test WER, as a mean over seeds."""
        summaries = [run.summary for run in self.runs if run.summary]
        if not (summaries and all("start" in summary for summary in summaries)):
            return None
        return float(np.mean([summary["start"]["test"]["wer"] for summary in summaries]))

    def apart_from(self, *prefixes: str) -> Hashable:
        """Equal for the groups that differ only in such keys."""
        ignored = (*prefixes, *self.tuned)
        kept = {k: v for k, v in self.runs[0].settings.items() if not k.startswith(ignored)}
        return self.section, self.test_data, json.dumps(kept)


def load_groups(paths: Sequence[Path]) -> tuple[list[Group], list[dict[str, Any]]]:
    """The groups in some run and study folders, and each study's study.json with a `title`."""
    studies = {}
    for path in (path for path in paths if (path / "study.json").exists()):
        title = os.path.relpath(path, os.path.commonpath(paths)) if len(paths) > 1 else ""
        studies[path] = read_json(path / "study.json", "arms", "runs") | {"title": title}
    groups = [group for path, study in studies.items() for group in _of_study(path, study)]
    groups += _of_runs([Run(path) for path in paths if path not in studies])
    if not groups:
        raise UsageError("No run of this study has finished yet.")
    return groups, list(studies.values())


def grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    found = collections.defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return found


def shared_labels(groups: Sequence[Group]) -> dict[str, str]:
    first = groups[0].labels
    return {k: v for k, v in first.items() if all(g.labels.get(k) == v for g in groups)}


def named(groups: Sequence[Group]) -> Iterator[tuple[str, str, Group]]:
    """Each with its exact name and the same in plain words, without what all of them share."""
    shared, sources = shared_labels(groups), {group.source for group in groups}

    def shortened(group: Group) -> Group:
        own = {key: value for key, value in group.labels.items() if key not in shared}
        source = group.source if len(sources) > 1 else ""
        return dataclasses.replace(group, labels=own, source=source) if own or source else group

    names, words = zip(*((x.name, x.words) for x in map(shortened, groups)), strict=True)
    if len(set(words)) < len(words):
        words = tuple(f"{text} ({number})" for number, text in enumerate(words, 1))
    return zip(names, words, groups, strict=True)


def _of_study(folder: Path, study: dict[str, Any]) -> list[Group]:
    counted = (run for run in study["runs"] if run["chosen"] and run["folder"])
    staged = len({run["stage"] for run in study["runs"]}) > 1
    arms, groups = {(arm["stage"], str(arm["arm"])): arm for arm in study["arms"]}, []
    for (stage, labels), runs in grouped(counted, lambda r: (r["stage"], str(r["arm"]))).items():
        group = Group(
            [Run(folder / run["folder"]) for run in runs],
            stage,
            runs[0]["arm"],
            list(runs[0]["tuned"]),
            in_study=True,
            source=f"{study['title']} {stage if staged else ''}".strip(),
        )
        if len({run.normalizer for run in group.runs if run.summary}) > 1:
            raise UsageError(
                f"The seeds of {group.name} were scored with different normalizers. Run the study "
                "again, which only scores them."
            )
        # A run may have been extended since the study wrote its tables.
        own, chosen = group.privacy, group.as_chosen
        arms[stage, labels] |= {
            **{key: chosen.get(key) for key in ("epsilon", "delta", "mu", "secret_seed")},
            "own_epsilon": own["epsilon"],
            **{name: own.get("extrapolated", {}).get(key) for name, key in EXTRAPOLATED.items()},
            "dev_scored_on": str(group.runs[0].dev_data or ""),
            "test_scored_on": str(group.test_data),
        }
        groups.append(group)
    return groups


def _of_runs(runs: Sequence[Run]) -> list[Group]:
    groups, modes = [], grouped(runs, lambda run: run.config.mode)
    for mode, alike in modes.items():
        settings = [run.settings for run in alike]
        keys = dict.fromkeys(key for own in settings for key in own)
        differing = [key for key in keys if len({repr(own.get(key)) for own in settings}) > 1]
        for same in grouped(alike, lambda run: json.dumps(run.settings)).values():
            own = same[0].settings
            labels = {key: str(own[key]) for key in differing if own.get(key) is not None}
            labels = labels or dict.fromkeys(differing, "null")
            if own["init_from"] and "init_from" in labels:
                labels["init_from"] = Path(own["init_from"]).name
            # A long list of differences says less than the folder's name. The page has the list.
            is_short = len(labels) <= _MOST_LABELS
            short = labels if is_short else {"run": same[0].folder.path.resolve().name}
            source = mode if len(modes) > 1 else ""
            groups.append(Group(same, mode, short, source=source, differences=labels))
    return groups
