"""What `tune` must keep to, for the ε of its choice to be known before the choice is made."""

import dataclasses
from collections.abc import Iterable

from fl_jax.config.settings import Config
from fl_jax.config.values import to_settings
from fl_jax.errors import UsageError
from fl_jax.runs.corpora import LastCorpus
from fl_jax.runs.resuming import with_usual_choices
from fl_jax.studies.cells import Cell, arms
from fl_jax.studies.study import Study

# The keys and sections that a run's ledger is made from.
_ACCOUNTED = (
    "data",
    "synthetic",
    "splits",
    "partition",
    "canaries.speakers",
    "init_from",
    "mode",
    "rounds",
    "cohort_size",
    "max_cohort_share",
    "sampling",
    "privacy",
)


def check_searches(study: Study) -> None:
    opener = LastCorpus()
    for cell in (cell for cell in arms(study) if cell.stage.searches(cell.arm)):
        config = require_one_mechanism(cell)
        if config.privacy.noisy and config.privacy.secret_seed is False:
            raise UsageError(
                "`trials` needs noise of its own for each trial. Leave privacy.secret_seed out."
            )
        if config.privacy.noisy:
            require_separate_dev(cell, opener(config).train.speakers, opener)


def require_one_mechanism(cell: Cell, drawn: Iterable[Cell] = ()) -> Config:
    """Returns the settings of the arm's first point, whose ε then stands for every point's."""
    first, *others = (point.check() for point in (*cell.points(), *drawn))
    of_first = to_settings(first)
    for settings in map(to_settings, others):
        for key, value in of_first.items():
            is_accounted = key in _ACCOUNTED or key.partition(".")[0] in _ACCOUNTED
            if is_accounted and settings.get(key) != value:
                raise UsageError(
                    "With `trials` or total_epsilon, every point of `tune` must spend the same, "
                    f"and those of {cell.arm_name} differ in {key}. Move that to `grid`."
                )
    return with_usual_choices(first)


def require_separate_dev(cell: Cell, clients: Iterable[str], opener: LastCorpus) -> None:
    """A dev score has no noise, so a choice by it would tell of a client who is in dev too."""
    if cell.stage.point_count(cell.arm) == 1:
        return
    first = dataclasses.replace(cell, candidate=cell.stage.point(cell.arm, 0))
    config = with_usual_choices(first.planned())
    corpus = opener(config)
    dev = corpus.dev.speakers if corpus.dev else []
    people = dict(zip(dev, dev, strict=True)) | corpus.aliases(dev)
    if config.splits.dev in corpus.report["splits_without_speakers"]:
        problem = "it names no speakers, so they may be clients too"
    elif shared := {people[name] for name in clients if name in people}:
        problem = f"{len(shared):,} of its speakers are clients too"
    else:
        return
    raise UsageError(
        f"`tune` chooses on dev, and {problem}. No ε covers that choice. Set splits.dev to a "
        "split of other speakers."
    )
