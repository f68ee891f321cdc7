"""Runs a study. Any number of processes may work on one at the same time."""

import contextlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock

from fl_jax.data.corpus import read_report
from fl_jax.errors import Diverged, UsageError
from fl_jax.parts.corpora import LastCorpus
from fl_jax.reports.page import report
from fl_jax.reports.reported_run import run_and_report
from fl_jax.runs import report_files
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ownership import is_study_folder
from fl_jax.runs.secret_file import save_secret
from fl_jax.studies import search, tables
from fl_jax.studies.budget import require_no_other_runs, within_budget
from fl_jax.studies.cells import Cell, cells
from fl_jax.studies.study import Study, load_study
from fl_jax.studies.total import STILL_RUNNING, no_total, total
from fl_jax.studies.tuning_rules import check_searches

log = logging.getLogger(__name__)


def sweep(
    study: str | Path, overrides: Sequence[str] = (), *, cell: int | None = None
) -> dict[str, Any]:
    """Takes a study's unfinished runs, writes its tables and report, and returns its study.json.

    A run that fails is listed under "failures", and is tried again by the next call. One that
    diverges is a result: it counts as 100% WER.

    Args:
      study: A shipped name or a YAML file.
      overrides: Such as "data=DIR", or "seed:rounds=10" for one stage.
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
            with contextlib.suppress(filelock.Timeout):
                worker.finish(each, wait)
    with _tables_lock(loaded):
        found = tables.write(loaded, total(loaded))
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
    points = {str(point): point for cell in chosen for point in cell.points()}
    for data in {point.check().data for point in points.values()} - {None}:
        read_report(str(data))


def _claim_folder(study: Study) -> None:
    """Refuses, and leaves as it was, one in which a user's file would be replaced."""
    # Another process may be between one report and the next.
    with _tables_lock(study) if is_study_folder(study.out) else contextlib.nullcontext():
        tables.require_free(study.out)
        report_files.require_free(study.out, study.stages)
    study.out.mkdir(0o700, parents=True, exist_ok=True)  # Its report has names and transcripts.
    if any(stage.trials for stage in study.stages.values()):
        with _tables_lock(study):
            search.keep_secret(study)
    require_no_other_runs(study)


def _tables_lock(study: Study) -> filelock.BaseFileLock:
    return filelock.FileLock(study.out / ".tables.lock")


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
            with filelock.FileLock(lock, blocking=wait):
                self._run(settled)
        self._seen.add(str(cell))

    def _run(self, cell: Cell) -> None:
        try:
            if not cell.outcome():
                with _tables_lock(cell.study):  # So that `fl-jax report` can show the runs so far.
                    tables.write(cell.study, no_total(STILL_RUNNING))
                    report_files.withdraw_report(cell.study.out, cell.study.stages)
                log.info("%s", cell)
                if cell.drawn:
                    cell.folder.mkdir(0o700, parents=True, exist_ok=True)
                    save_secret(RunFolder(cell.folder), cell.drawn.secret)
                run_and_report(cell.config(), self._opener)
        except Diverged as error:  # That is a result, and to try again would give the same.
            log.warning("%s diverged: %s", cell, error)
        except Exception as error:  # Whatever ends one run, the others are still wanted.
            self.fail(cell, str(error) if isinstance(error, UsageError) else repr(error))

    def fail(self, cell: Cell | str, reason: str) -> None:
        self.failures[str(cell)] = reason
        log.warning("%s failed: %s", cell, reason)
