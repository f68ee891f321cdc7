"""Runs a study. Any number of processes may work on one at the same time."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fl_jax.checks import require_count
from fl_jax.config.overrides import Overrides
from fl_jax.config.settings import Config
from fl_jax.cores import core_count
from fl_jax.data.corpus import read_report
from fl_jax.data_prep import locks
from fl_jax.errors import Diverged, UsageError, users_mistake
from fl_jax.evaluation.reports.page import report
from fl_jax.execution import processes
from fl_jax.progress import progress_bar
from fl_jax.runs import own_files
from fl_jax.runs.corpora import LastCorpus
from fl_jax.runs.files import DamagedFile
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.own_files import is_study_folder
from fl_jax.runs.resuming import load_experiment
from fl_jax.runs.stored_run import StoredRun
from fl_jax.signals import stop_signals
from fl_jax.studies import tables, team
from fl_jax.studies.budget import require_no_other_runs, within_budget
from fl_jax.studies.cells import Cell, arms, cells
from fl_jax.studies.choices import record_choice, require_covered_choice
from fl_jax.studies.jobs import in_each_job, shares
from fl_jax.studies.study import Study, load_study
from fl_jax.studies.total import STILL_RUNNING, no_total, total
from fl_jax.studies.trainings import Trainings
from fl_jax.studies.tuning_rules import check_searches, require_one_mechanism
from fl_jax.training import hosts
from fl_jax.training.run import run_and_report

log = logging.getLogger(__name__)

# So many runs' settings are checked in about a second.
_QUICKLY_CHECKED = 100
_SECONDS_BETWEEN_LOOKS = 0.5


def sweep(
    study: str | Path, overrides: Overrides = (), *, cell: int | None = None, jobs: int = 1
) -> dict[str, Any]:
    """Takes a study's unfinished runs, writes its tables and report, and returns its study.json.

    A run that fails is listed under "failures", and is tried again by the next call. One that
    diverges is a result: it counts as 100% WER.

    Args:
      study: A shipped name or a YAML file.
      overrides: As for `run`. A key such as "seed:rounds" is for one stage.
      cell: Take only this run, counted from 0, and whatever it needs.
      jobs: Take so many runs at a time, each on its own share of this host's GPUs or cores.
    """
    loaded = load_study(study, overrides)
    with stop_signals():
        widest = checked(loaded, cell, jobs)
        if jobs > 1:
            return _in_jobs(loaded, cell, jobs)
        hosts.join(widest, work=f"{loaded.out.resolve()} {cell}")
        if processes.has_peers() and not processes.is_writer():
            return team.follow(functools.partial(_join_run, loaded, LastCorpus()))
        with processes.watched(widest.hosts.hung_minutes):
            return team.lead(functools.partial(_in_turn, loaded, cell))


def checked(study: Study, cell: int | None, jobs: int) -> Config:
    """Refuses wrong settings before any run, and returns those that ask for most devices."""
    with users_mistake():
        require_count("--jobs", jobs)
    configs = _check(_chosen(study, cell))
    if jobs > 1 and any(config.hosts.coordinator or config.hosts.slurm for config in configs):
        raise UsageError("--jobs divides one host, and `hosts` joins several. Leave one out.")
    return max(configs, key=lambda config: config.devices or core_count())


def with_noise(study: Study) -> Study:
    """That of its `total_epsilon`, if it has one. Refuses a search that no ε would cover."""
    check_searches(study := within_budget(study))
    return study


def _in_turn(study: Study, cell: int | None) -> dict[str, Any]:
    _claim_folder(study := with_noise(study))
    return _conclude(study, cell, _Worker().take(_chosen(study, cell)))


def _in_jobs(study: Study, cell: int | None, jobs: int) -> dict[str, Any]:
    """This process leaves JAX alone until they have ended, or it would hold their GPUs."""
    failures: dict[str, str] = {}
    found = in_each_job(functools.partial(_as_a_job, study, cell), shares(jobs))
    for number, own in enumerate(found, 1):
        if own is None:
            own = {f"job {number}": "It crashed or was killed, as for want of memory."}
            log.warning("job %d failed: %s", number, *own.values())
        failures |= own
    _claim_folder(study := with_noise(study))
    return _conclude(study, cell, failures)


def _as_a_job(study: Study, cell: int | None, scratch: Path) -> dict[str, str]:
    _claim_folder(study := with_noise(study))
    return _Worker(scratch).take(_chosen(study, cell))


def _join_run(study: Study, opener: LastCorpus, stage: str, overrides: Sequence[str]) -> None:
    run_and_report(load_experiment(study.stages[stage].extends, overrides), opener)


def _conclude(study: Study, cell: int | None, failures: dict[str, str]) -> dict[str, Any]:
    with _tables_lock(study):
        winners = _record_choices(arms(study), LastCorpus())
        found = tables.write(study, total(study))
        for folder in map(RunFolder, winners):
            if folder.summary.exists() and not (folder.path / own_files.PAGE).exists():
                report(folder.path)
        # The cells of a job array leave the page to the last of them.
        complete = not any(arm["unfinished"] for arm in found["arms"])
        if any(arm["seeds"] for arm in found["arms"]) and (cell is None or complete):
            log.info("Wrote %s", report(study.out))
    if (found["total_epsilon"] or 0) > (study.total_epsilon or math.inf):
        failures["total_epsilon"] = f"the runs have spent more than {study.total_epsilon:g}."
        log.warning("total_epsilon failed: %s", failures["total_epsilon"])
    return found | {"failures": failures}


def _chosen(study: Study, cell: int | None) -> list[Cell]:
    every = list(cells(study))
    if cell is not None and cell not in range(len(every)):
        raise UsageError(f"This study's cells are 0 to {len(every) - 1}; got {cell}.")
    return every if cell is None else [every[cell]]


def _check(chosen: Sequence[Cell]) -> list[Config]:
    one_of_each_arm = {cell.arm_name: cell for cell in chosen}.values()
    points, configs = [point for cell in one_of_each_arm for point in cell.points()], []
    with progress_bar("checking settings") as update:
        for done, point in enumerate(points, 1):
            configs.append(point.check())
            if len(points) > _QUICKLY_CHECKED:
                update(done, len(points))
    for data in {config.data for config in configs} - {None}:
        read_report(str(data))
    return configs


def _claim_folder(study: Study) -> None:
    """Refuses, and leaves as it was, one in which a user's file would be replaced."""
    # Another process may be between one report and the next.
    with _tables_lock(study) if is_study_folder(study.out) else contextlib.nullcontext():
        tables.require_free(study.out)
        own_files.require_free(study.out, study.stages)
    study.out.mkdir(0o700, parents=True, exist_ok=True)  # Its report has names and transcripts.
    with _tables_lock(study):
        trainings, runs = Trainings.read(study.out), _readable_runs(study)
        trainings.note(runs, {})
        if searches := [cell for cell in arms(study) if cell.stage.searches(cell.arm)]:
            trainings.keep_secret()
        trainings.save()
        trainings.note(runs, _points(x for cell in arms(study) for x in cell.trials()))
        trainings.save()
        for cell in searches:
            require_one_mechanism(cell, (dataclasses.replace(x, drawn=None) for x in cell.trials()))
        _require_every_trial(searches, trainings)
        opener = LastCorpus()
        require_no_other_runs(study, trainings, opener)
        for cell in arms(study):
            require_covered_choice(cell, trainings, runs, opener)


def _readable_runs(study: Study) -> list[StoredRun]:
    """A damaged one fails when its turn comes, and the others are still wanted."""
    runs = []
    for record in study.out.glob("*/*/run.json"):
        with contextlib.suppress(UsageError):
            if (run := StoredRun(record.parent)).ledger.rounds_counted and run.lineage:
                runs.append(run)
    return runs


def _points(cells: Iterable[Cell]) -> dict[Path, tuple[str, str]]:
    """Of those among which an arm chooses, by their folders."""
    tried = (cell for cell in cells if cell.seed == cell.stage.seeds[0])
    return {cell.folder: (cell.arm_name, cell.point_name) for cell in tried}


def _require_every_trial(searches: Sequence[Cell], trainings: Trainings) -> None:
    """One that was trained again would be one more than was drawn."""
    begun = {trainings.out / x.folder for x in trainings.by_name.values() if x.own}
    for trial in (trial for cell in searches for trial in cell.trials()):
        if trial.folder in begun and not RunFolder(trial.folder).record.exists():
            raise UsageError(
                f"{trial.folder} was removed, and no ε would cover a search that trained it again. "
                "Put it back, or choose another `out`."
            )
    for cell in searches if trainings.is_older else ():
        of_arm = (x for x in trainings.by_name.values() if x.arm in (None, cell.arm_name))
        if any(x.is_trial for x in of_arm) and not any(
            trial.folder.exists() for trial in cell.trials()
        ):
            raise UsageError(
                f"An earlier fl-jax drew the trials in {trainings.out} from other settings, or "
                "from paths that were spelt otherwise. Give them as then, or choose another `out`."
            )


def _tables_lock(study: Study) -> contextlib.AbstractContextManager[None]:
    return locks.held(study.out / ".tables.lock")


def _record_choices(of_arms: Iterable[Cell], opener: LastCorpus) -> list[Path]:
    """Under the lock. Returns the runs that carry those arms' choices."""
    chosen, read = [], functools.cache(Trainings.read)
    for cell in of_arms:
        with contextlib.suppress(DamagedFile):  # Its run fails, and says why.
            chosen += record_choice(cell, read(cell.study.out), opener)
    return chosen


class _Worker:
    """In `scratch`, the jobs of one sweep mark the runs that they try, so that each fails once."""

    def __init__(self, scratch: Path | None = None) -> None:
        self._failures: dict[str, str] = {}
        self._seen: set[str] = set()
        self._opener, self._scratch = LastCorpus(), scratch

    def take(self, chosen: Sequence[Cell]) -> dict[str, str]:
        """Returns the failures. It waits only while other processes hold all that is left."""
        while chosen := self._held_elsewhere(chosen):
            pass
        return self._failures

    def _held_elsewhere(self, chosen: Sequence[Cell]) -> list[Cell]:
        """Takes the others."""
        held: set[str] = set()
        if left := [cell for cell in chosen if not self._finish(cell, held)]:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return left

    def _finish(self, cell: Cell, held: set[str]) -> bool:
        """False if another process holds it, or a run that it needs. It then joins `held`."""
        if (name := str(cell)) in self._seen or name in held:
            return name in self._seen
        # A list, so that a trial which is held keeps this process from none of the others.
        is_ready = all([self._finish(needed, held) for needed in cell.needs()])  # noqa: C419
        is_finished = is_ready and self._run_unless_held(cell)
        (self._seen if is_finished else held).add(name)
        return is_finished

    def _run_unless_held(self, cell: Cell) -> bool:
        if not (settled := cell.settled()):
            self._fail(cell, "Runs of this arm have not finished, so dev chose none.")
            return True
        try:
            with locks.held(settled.folder.with_name(f".{settled.folder.name}.lock"), wait=False):
                if self._is_first_to_try(settled):
                    self._run(settled)
        except locks.LockHeld:
            return False
        return True

    def _is_first_to_try(self, cell: Cell) -> bool:
        if self._scratch is None:
            return True
        mark = self._scratch / hashlib.sha256(bytes(cell.folder)).hexdigest()
        is_first = not mark.exists()
        mark.touch()
        return is_first

    def _run(self, cell: Cell) -> None:
        try:
            if not cell.outcome():
                with _tables_lock(cell.study):  # So that `fl-jax report` can show the runs so far.
                    _record_choices(filter(None, [cell.starting_model()]), self._opener)
                    tables.write(cell.study, no_total(STILL_RUNNING))
                    own_files.withdraw_report(cell.study.out, cell.study.stages)
                log.info("%s", cell)
                # From its first round on, a run may be exported and removed.
                note_once = functools.cache(lambda: self._note(cell))
                try:
                    config = cell.config()
                    with team.taken_by_all(cell.stage_name, cell.overrides()):
                        run_and_report(config, self._opener, lambda _: note_once())
                finally:
                    self._note(cell)
        except team.OutOfStep:
            raise
        except Diverged as error:  # That is a result, and to try again would give the same.
            log.warning("%s diverged: %s", cell, error)
        except Exception as error:  # Whatever ends one run, the others are still wanted.
            self._fail(cell, str(error) if isinstance(error, UsageError) else repr(error))

    def _note(self, cell: Cell) -> None:
        if RunFolder(cell.folder).record.exists():
            with _tables_lock(cell.study):
                trainings = Trainings.read(cell.study.out)
                trainings.note([StoredRun(cell.folder)], _points([cell]))
                trainings.save()
                _record_choices([cell], self._opener)

    def _fail(self, cell: Cell, reason: str) -> None:
        self._failures[str(cell)] = reason
        log.warning("%s failed: %s", cell, reason)
