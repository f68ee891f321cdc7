"""Finds the speech on which a model is to be scored."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.data.corpus import read_report
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.paths import local_path
from fl_jax.runs.corpora import corpus_folder, open_corpus
from fl_jax.runs.scored_data import ScoredData
from fl_jax.runs.stored_run import TrainedRun
from fl_jax.speech.scores.normalizers import STANDARD, Normalizer, normalizer_for

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ScoredSplit:
    """`report` is its corpus's."""

    name: ScoredData
    report: dict[str, Any]
    utterances: Utterances
    normalizer: Normalizer

    def transcripts(self, hypotheses: Sequence[str]) -> Transcripts:
        return Transcripts.of(self.utterances, hypotheses, self.normalizer)

    def description(self) -> dict[str, Any]:
        return dataclasses.asdict(self.name) | {"synthetic": self.report["synthetic"]}

    def check(self, by: str | None) -> None:
        """Before a model spends minutes on it."""
        if by is not None:
            self.transcripts([""] * len(self.utterances)).groups(by)
        if self.name.split in self.report["splits_without_speakers"]:
            log.warning("This split names no speakers, so its intervals may be too narrow.")


def open_split(
    model: str, run: TrainedRun | None, data: str | Path | None, split: str | None, normalizer: str
) -> ScoredSplit:
    """`model` is a name, and `run` what it names if that is one."""
    if run:
        return split_of_run(run, data, split or run.config.splits.test, normalizer)
    if data is None:
        raise UsageError(
            f"{model} is not a run, so it has no corpus of its own. Give one as --data."
        )
    folder, split = local_path(data), split or "test"
    report = read_report(folder)
    if split == "test" and split not in report["splits"]:
        raise UsageError(
            f"{folder} has no test split, and only a run knows whom it held out.\nUse `fl-jax "
            f"compare {model} RUN`, or give --split for speech that it never trained on."
        )
    rules = normalizer_for(report, normalizer)
    name = ScoredData(folder.resolve().name, report["fingerprint"], split, rules.name)
    return ScoredSplit(name, report, Utterances.open(folder, [split]).for_scoring(split), rules)


def split_of_run(
    run: TrainedRun, data: str | Path | None, split: str, normalizer: str = STANDARD
) -> ScoredSplit:
    """The run may have held the split out itself."""
    config = run.config if data is None else dataclasses.replace(run.config, data=str(data))
    folder, path = corpus_folder(config), run.folder.path
    if data is None and not folder.exists():
        raise UsageError(
            f"The corpus of {path} is no longer at {folder}. Give its place as --data."
        )
    report = read_report(folder)
    is_own = report["fingerprint"] == run.record["corpus"]["fingerprint"]
    if data is None and not is_own:
        log.warning("%s now holds another corpus than the one that %s trained on.", folder, path)
    held_out = open_corpus(config).held_out if is_own and split not in report["splits"] else {}
    rules = normalizer_for(report, normalizer)
    name = ScoredData.of_run(config, report["fingerprint"], split, rules.name, split in held_out)
    utterances = held_out.get(split) or Utterances.open(folder, [split])
    return ScoredSplit(name, report, utterances.for_scoring(split), rules)
