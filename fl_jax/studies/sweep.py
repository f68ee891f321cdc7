"""Runs a study. Any number of processes may work on one at the same time."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fl_jax.config.overrides import Overrides
from fl_jax.data.corpus import read_report
from fl_jax.data_prep import locks
from fl_jax.errors import Diverged, UsageError
from fl_jax.evaluation.reports.page import report
from fl_jax.progress import progress_bar
from fl_jax.runs import own_files
from fl_jax.runs.corpora import LastCorpus
from fl_jax.runs.files import DamagedFile
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.own_files import is_study_folder
from fl_jax.runs.stored_run import StoredRun
from fl_jax.studies import tables
from fl_jax.studies.budget import require_no_other_runs, within_budget
from fl_jax.studies.cells import Cell, arms, cells
from fl_jax.studies.choices import record_choice, require_covered_choice
from fl_jax.studies.study import Study, load_study
from fl_jax.studies.total import STILL_RUNNING, no_total, total
from fl_jax.studies.trainings import Trainings
from fl_jax.studies.tuning_rules import check_searches, require_one_mechanism
from fl_jax.training.run import run_and_report

log = logging.getLogger(__name__)

# So many runs' settings are checked in about a second.
_QUICKLY_CHECKED = 100


def sweep(
    study: str | Path, overrides: Overrides = (), *, cell: int | None = None
) -> dict[str, Any]:
    """Takes a study's unfinished runs, writes its tables and report, and returns its study.json.

    A run that fails is listed under "failures", and is tried again by the next call. One that
    diverges is a result: it counts as 100% WER.

    Args:
      study: A shipped name or a YAML file.
      overrides: As for `run`. A key such as "seed:rounds" is for one stage.
      cell: Take only this run, counted from 0, and whatever it needs.
    """
    loaded = load_study(study, overrides)
    _check(_chosen(loaded, cell))
    loaded = within_budget(loaded)
    check_searches(loaded)
    _claim_folder(loaded)
    worker, chosen = _Worker(), _chosen(loaded, cell)
    # What another process holds is passed over at first, and waited for at the end.
    for wait in (False, True):
        for each in chosen:
            with contextlib.suppress(locks.LockHeld):
                worker.finish(each, wait)
    with _tables_lock(loaded):
        winners = worker.record_choices(arms(loaded))
        found = tables.write(loaded, total(loaded))
        for folder in map(RunFolder, winners):
            if folder.summary.exists() and not (folder.path / own_files.PAGE).exists():
                report(folder.path)
        # The cells of a job array leave the page to the last of them.
        complete = not any(arm["unfinished"] for arm in found["arms"])
        if any(arm["seeds"] for arm in found["arms"]) and (cell is None or complete):
            log.info("Wrote %s", report(loaded.out))
    if (found["total_epsilon"] or 0) > (loaded.total_epsilon or math.inf):
        worker.fail("total_epsilon", f"the runs have spent more than {loaded.total_epsilon:g}.")
    return found | {"failures": worker.failures}


def _chosen(study: Study, cell: int | None) -> list[Cell]:
    every = list(cells(study))
    if cell is not None and cell not in range(len(every)):
        raise UsageError(f"This study's cells are 0 to {len(every) - 1}; got {cell}.")
    return every if cell is None else [every[cell]]


def _check(chosen: Sequence[Cell]) -> None:
    one_of_each_arm = {cell.arm_name: cell for cell in chosen}.values()
    points, corpora = [point for cell in one_of_each_arm for point in cell.points()], set()
    with progress_bar("checking settings") as update:
        for done, point in enumerate(points, 1):
            corpora.add(point.check().data)
            if len(points) > _QUICKLY_CHECKED:
                update(done, len(points))
    for data in corpora - {None}:
        read_report(str(data))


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


class _Worker:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        self._seen: set[str] = set()
        self._opener = LastCorpus()

    def finish(self, cell: Cell, wait: bool) -> None:
        if str(cell) in self._seen:
            return
        for needed in cell.needs():
            self.finish(needed, wait)
        if not (settled := cell.settled()):
            self.fail(cell, "Runs of this arm have not finished, so dev chose none.")
        else:
            lock = settled.folder.with_name(f".{settled.folder.name}.lock")
            with locks.held(lock, wait=wait):
                self._run(settled)
        self._seen.add(str(cell))

    def _run(self, cell: Cell) -> None:
        try:
            if not cell.outcome():
                with _tables_lock(cell.study):  # So that `fl-jax report` can show the runs so far.
                    self.record_choices(filter(None, [cell.starting_model()]))
                    tables.write(cell.study, no_total(STILL_RUNNING))
                    own_files.withdraw_report(cell.study.out, cell.study.stages)
                log.info("%s", cell)
                # From its first round on, a run may be exported and removed.
                note_once = functools.cache(lambda: self._note(cell))
                try:
                    run_and_report(cell.config(), self._opener, lambda _: note_once())
                finally:
                    self._note(cell)
        except Diverged as error:  # That is a result, and to try again would give the same.
            log.warning("%s diverged: %s", cell, error)
        except Exception as error:  # Whatever ends one run, the others are still wanted.
            self.fail(cell, str(error) if isinstance(error, UsageError) else repr(error))

    def record_choices(self, of_arms: Iterable[Cell]) -> list[Path]:
        """Under the lock. Returns the runs that carry those arms' choices."""
        chosen, read = [], functools.cache(Trainings.read)
        for cell in of_arms:
            with contextlib.suppress(DamagedFile):  # Its run fails, and says why.
                chosen += record_choice(cell, read(cell.study.out), self._opener)
        return chosen

    def _note(self, cell: Cell) -> None:
        if RunFolder(cell.folder).record.exists():
            with _tables_lock(cell.study):
                trainings = Trainings.read(cell.study.out)
                trainings.note([StoredRun(cell.folder)], _points([cell]))
                trainings.save()
                self.record_choices([cell])

    def fail(self, cell: Cell | str, reason: str) -> None:
        self.failures[str(cell)] = reason
        log.warning("%s failed: %s", cell, reason)
