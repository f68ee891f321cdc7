"""A run as users start it: training, testing, and then its report."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fl_jax.config.settings import Config
from fl_jax.evaluation.reports.page import report
from fl_jax.execution.processes import is_writer
from fl_jax.runs.corpora import Corpus, open_corpus
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import load_experiment
from fl_jax.runs.stored import report_files
from fl_jax.training.loop import train_and_test
from fl_jax.training.trackers.tracking import OnRound

log = logging.getLogger(__name__)


def run(
    experiment: str | Path, overrides: Sequence[str] = (), *, on_round: OnRound | None = None
) -> dict[str, Any]:
    """Trains, tests, and returns the contents of the run's summary.json. Call it again to resume.

    Args:
      experiment: A shipped name or a YAML file.
      overrides: Settings such as "rounds=10".
      on_round: Gets each round's line of metrics.jsonl, as a dict. If it fails, the run goes on.

    Raises:
      UsageError: A setting or a file is wrong.
    """
    return run_and_report(load_experiment(experiment, overrides), on_round=on_round)


def run_and_report(
    config: Config,
    opener: Callable[[Config], Corpus] = open_corpus,
    on_round: OnRound | None = None,
) -> dict[str, Any]:
    report_files.require_free(RunFolder(str(config.out)).path, [config.mode])
    summary = train_and_test(config, opener, on_round)
    if is_writer():
        log.info("Wrote %s", report(summary["out"]))
    return summary
