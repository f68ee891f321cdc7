"""The runs of a study: their order, their folders, what each waits for and how it ended.

Configs and weights are slow to load, so answers are kept. Each is for one `Study`, which is one
call of `sweep`, and for the contents of the summary that it rests on.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fl_jax.config.files import run_name
from fl_jax.config.overrides import as_override
from fl_jax.config.settings import Config
from fl_jax.config.values import to_settings
from fl_jax.data.corpus import read_report
from fl_jax.errors import UsageError, users_mistake
from fl_jax.evaluation.reports.tables import describe
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.privacy.accounting.renyi import draw_trials
from fl_jax.privacy.secrecy import derive
from fl_jax.runs import resuming
from fl_jax.runs.corpora import corpus_folder
from fl_jax.runs.files import read_json, read_lines
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import defining_settings, unusual_settings, with_usual_choices
from fl_jax.runs.sources.stored_model import SOURCE_KEYS, digest_at
from fl_jax.runs.start_files import read_secret
from fl_jax.runs.stored_run import StoredRun
from fl_jax.studies.study import MOST_RUNS, Arm, Settings, Stage, Study
from fl_jax.studies.trainings import Trainings

# With splits.train, they decide who is held out for dev where a corpus has no such split.
_PARTITION_KEYS = {"partition.seed", "partition.held_out_share", "partition.shares"}

Stamp = tuple[Study, bytes]


class Outcome(NamedTuple):
    """A run that diverged has no summary, unless an older release let it go on to its end."""

    summary: dict[str, Any] | None
    diverged: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """The lower, the better."""
        wer = self.summary.get("dev", {}).get("wer", 0) if self.summary else math.inf
        return self.diverged, wer


@dataclasses.dataclass(frozen=True)
class Cell:
    """One run.

    Attributes:
      candidate: Its point of `tune`. None stands for the one that dev will choose.
      drawn: Its name, if it is a trial of a random search. That is not its place in the order,
        which would tell how many there are at least.
    """

    study: Study
    stage_name: str
    arm: Arm
    seed: int
    candidate: Arm | None
    drawn: str | None = None

    @property
    def stage(self) -> Stage:
        return self.study.stages[self.stage_name]

    @property
    def arm_name(self) -> str:
        return f"{self.stage_name} {describe(self.arm)}".strip()

    @property
    def point_name(self) -> str:
        return describe(self.candidate or {})

    def __str__(self) -> str:
        return " ".join([self.stage_name, *self._labels(self.candidate or {})])

    def needs(self) -> list["Cell"]:
        """The cells that must have been run before this one's settings are known."""
        start = self.starting_model()
        own = self.trials() if self.candidate is None else []
        return [start, *own] if start else own

    def points(self) -> list["Cell"]:
        """A run for each of the stage's `candidates` in this cell's arm."""
        first, points = self.stage.seeds[0], self.stage.candidates(self.arm)
        return [dataclasses.replace(self, seed=first, candidate=x, drawn=None) for x in points]

    def trials(self) -> list["Cell"]:
        """The runs among which this cell's arm chooses."""
        if not self.stage.searches(self.arm):
            return self.points()
        return _drawn(self.study, self.stage_name, tuple(self.arm.items()))

    def best_trial(self) -> "Cell | None":
        """The one with the lowest dev WER, of those that have ended. Any that diverged are last."""
        trials = self.trials()
        ended = [(cell, found) for cell in trials if (found := cell.outcome())]
        # A choice that a late trial could overturn would cost privacy twice.
        is_final = self.stage.searches(self.arm) or self.study.total_epsilon is not None
        if is_final and len(ended) < len(trials):
            return None
        return min(ended, key=lambda pair: pair[1].rank)[0] if ended else None

    def settled(self) -> "Cell | None":
        """This cell with its candidate, if that is known yet."""
        return self if self.candidate is not None else self.settled_by(self.best_trial())

    def settled_by(self, best: "Cell | None") -> "Cell | None":
        if self.candidate is not None:
            return self
        return None if best is None else dataclasses.replace(best, seed=self.seed)

    @property
    def folder(self) -> Path:
        first, *others = self._labels(self.candidate or {})
        return self.study.out / self.stage_name / run_name(first, others).lstrip(".")

    def config(self) -> Config:
        """Refuses a folder whose run began from another model than the study now gives it."""
        config = _config(self.study, self.stage_name, self.overrides())
        if RunFolder(self.folder).has_begun() and (source := _changed_source(self.study, config)):
            raise UsageError(
                f"{source} has changed since this run began from it. Put it back as it was, or "
                "choose another `out`."
            )
        return config

    def check(self) -> Config:
        """Refuses wrong settings before anything has been trained."""
        with users_mistake(f"{self}: "):
            if {"seed", "out"} & self.stage.overrides(self.arm, self.candidate or {}).keys():
                raise ValueError("the study sets each run's `seed` and `out`. Give `seeds`.")
            config = self.planned()
            if self.stage.point_count(self.arm) > 1 and not config.splits.dev:
                raise ValueError("`tune` chooses on dev: set splits.dev.")
            if scored_on := _keys_that_move_dev(config, set(self.candidate or ())):
                raise ValueError(
                    f"`tune` cannot rank WERs on different speech. Move {min(scored_on)} to `grid`."
                )
            return config

    def planned(self) -> Config:
        """Its settings before any run. `init_from` may be a stage's name."""
        start = {"init_from": self.stage.init_from} if self.stage.init_from else {}
        return _config(self.study, self.stage_name, self.overrides(start))

    def outcome(self) -> Outcome | None:
        """How the run ended, if it has done so as the study now describes it."""
        folder = RunFolder(self.folder)
        if not (folder.summary.exists() or folder.divergence.exists()):
            return None
        try:
            start = self._start()
            described = (self.study, self.stage_name, self.overrides(start))
            if folder.summary.exists():
                stamps = tuple(stamp(self.study, run) for run in (self.folder, *start.values()))
                return _finished(*described, stamps)
            return Outcome(None, True) if _has_diverged(self.study, _config(*described)) else None
        except UsageError:  # Running the cell reports it.
            return None

    def _start(self) -> Settings:
        """The `init_from` of a stage that has a starting model."""
        if not (source := self.starting_model()):
            return {}
        if not ((best := source.settled()) and best.outcome()):
            raise UsageError(f"Its starting model, {source}, has not finished.")
        if not RunFolder(best.folder).summary.exists():
            raise UsageError(f"Its starting model, {source}, diverged. Change its settings.")
        folder, now = RunFolder(self.folder), read_json(RunFolder(best.folder).summary)["rounds"]
        if folder.record.exists() and (then := folder.read_record().get("seed_round", now)) != now:
            raise UsageError(
                f"It began from round {then} of its starting model, which has now taken {now}. "
                "Choose another `out`."
            )
        return {"init_from": str(best.folder)}

    def overrides(self, start: Settings | None = None) -> tuple[str, ...]:
        """Of its stage's experiment. `start` takes the place of its starting model."""
        start = self._start() if start is None else start
        own: Settings = {"seed": self.seed, "out": str(self.folder)}
        if self.drawn:  # A tracker would show how many trials there are.
            own |= {"privacy.searched": True, "trackers": []}
        settings = self.stage.overrides(self.arm, self.candidate or {})
        settings |= self.study.noise.get(self.arm_name, {}) | start | own
        return tuple(as_override(*pair) for pair in settings.items())

    def starting_model(self) -> "Cell | None":
        if not (name := self.stage.init_from):
            return None
        stage = self.study.stages[name]
        arm = {axis: self.arm[axis] for axis in stage.grid}
        seed = self.seed if self.seed in stage.seeds else stage.seeds[0]
        return Cell(self.study, name, arm, seed, None)

    def _labels(self, candidate: Arm) -> list[str]:
        labels = self.arm | candidate | {"seed": self.seed}
        trial = [f"trial={self.drawn}"] if self.drawn else []
        return [*(f"{axis}={label}" for axis, label in labels.items()), *trial]


def arms(study: Study) -> Iterator[Cell]:
    """For each arm, the run that dev will choose under the first seed."""
    for name, stage in study.stages.items():
        yield from (Cell(study, name, arm, stage.seeds[0], None) for arm in stage.arms())


def cells(study: Study) -> Iterator[Cell]:
    """Stage by stage: every arm's trials under the first seed, then the other seeds.

    A random search is one cell, since the number of its trials is secret.
    """
    for name, stage in study.stages.items():
        for arm in stage.arms():
            chosen = Cell(study, name, arm, stage.seeds[0], None)
            yield from [chosen] if stage.searches(arm) else chosen.points()
        for seed in stage.seeds[1:]:
            for arm in stage.arms():
                only = stage.point(arm, 0) if stage.point_count(arm) == 1 else None
                yield Cell(study, name, arm, seed, only)


@functools.lru_cache(MOST_RUNS)
def _drawn(study: Study, name: str, arm: tuple[tuple[str, str], ...]) -> list[Cell]:
    """The trials of a random search, from the study's secret, so that it resumes exactly.

    A starting model and a tokenizer's file are left to each run, which knows them by content.
    """
    stage = study.stages[name]
    cell, count = Cell(study, name, dict(arm), stage.seeds[0], None), stage.point_count(dict(arm))
    of_study, mean = read_secret(RunFolder(study.out)), float(stage.trials or 0)
    assert of_study, "`keep_secret` comes first."

    def at(index: int, drawn: str | None = None) -> Cell:
        return dataclasses.replace(cell, candidate=stage.point(cell.arm, index), drawn=drawn)

    def drawn_for(points: Iterable[Cell], ignored: Sequence[str]) -> list[Cell]:
        """Each trial takes any point, even another's. Other settings, another search."""
        settings = [
            (sorted(x for x in unusual_settings(own).items() if x[0] not in ignored), own.rounds)
            for own in map(Cell.planned, points)
        ]
        secret = derive(of_study, "search", cell.arm_name, mean, repr(settings))
        rng = np.random.default_rng(list(secret))
        chosen = enumerate(rng.integers(count, size=draw_trials(mean, rng)).tolist())
        return [at(x, derive(derive(secret, "trial", n), "name").hex()[:10]) for n, x in chosen]

    # Up to run format 4, a search followed all its points, with their paths as they were typed.
    if count <= MOST_RUNS and Trainings.read(study.out).is_older:
        earlier = drawn_for(map(at, range(count)), ignored=())
        if any(trial.folder.exists() for trial in earlier):
            return earlier
    return drawn_for(cell.points(), SOURCE_KEYS)


def _keys_that_move_dev(config: Config, keys: set[str]) -> set[str]:
    moving = keys & {"data", "splits.dev", "synthetic.seed"}
    if_held_out = keys & {"splits.train", *_PARTITION_KEYS}
    if not (if_held_out and config.data):
        return moving
    is_held_out = with_usual_choices(config).splits.dev not in read_report(config.data)["splits"]
    return moving | if_held_out if is_held_out else moving


@functools.lru_cache(MOST_RUNS)
def _config(study: Study, stage: str, overrides: tuple[str, ...]) -> Config:
    return resuming.load_experiment(study.stages[stage].extends, overrides)


def stamp(study: Study, run: str | Path) -> Stamp:
    try:
        return study, RunFolder(run).summary.read_bytes()
    except OSError:
        return study, b""


@functools.lru_cache(MOST_RUNS)
def _finished(
    study: Study, stage: str, overrides: tuple[str, ...], stamps: tuple[Stamp, ...]
) -> Outcome | None:
    """An answer stands until the run's summary, or its starting model's, changes."""
    config = _config(study, stage, overrides)
    folder = RunFolder(str(config.out))
    summary = folder.read_summary()
    if not summary or _changed_source(study, config) or not resuming.has_finished(folder, config):
        return None
    last = read_lines(folder.metrics, "loss")[-1:]
    return Outcome(summary, any(line["loss"] is None for line in last))


def _has_diverged(study: Study, config: Config) -> bool:
    """Whether to run it would only be to diverge again."""
    folder = RunFolder(str(config.out))
    stored = StoredRun(folder.path)
    resolved = resuming.continued(folder, config).for_population(len(stored.lineage.speakers))
    fingerprint = read_report(corpus_folder(config))["fingerprint"]
    return (
        # Until a round is written, `continued` takes any settings.
        (folder.has_begun() or defining_settings(resolved) == defining_settings(stored.recorded))
        and read_json(folder.divergence, "round")["round"] <= config.rounds
        and stored.record["corpus"]["fingerprint"] == fingerprint
        and not _changed_source(study, config)
    )


def _changed_source(study: Study, config: Config) -> str | None:
    """A starting model or tokenizer's file that is no longer the one that the run began from.

    Older runs recorded no digests. Those, and runs whose source is gone, are taken at their word.
    """
    settings = to_settings(config)
    for key, then in RunFolder(str(config.out)).read_record().get("sources", {}).items():
        is_local = (path := settings.get(key)) and not is_hub_name(path)
        if is_local and _digest(key, path, stamp(study, str(path))) not in (then, None):
            return path
    return None


@functools.lru_cache(MOST_RUNS)
def _digest(key: str, path: str, stamp: Stamp) -> str | None:
    return digest_at(key, path)
