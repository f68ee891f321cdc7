"""Writes what `tune` cost into the runs that it chose, so that the cost travels with them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fl_jax.accounting.mechanism import can_compose
from fl_jax.accounting.statement import all_secret
from fl_jax.errors import UsageError
from fl_jax.parts.accounts import privacy_summary
from fl_jax.parts.corpora import LastCorpus
from fl_jax.runs.files import write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.choice import Choice, save_choice
from fl_jax.runs.report_files import withdraw_report
from fl_jax.sources.stored_run import StoredRun
from fl_jax.studies.cells import Cell
from fl_jax.studies.trainings import Training, Trainings, name_of, spent_by
from fl_jax.studies.tuning_rules import require_unheard_dev


def record_choice(cell: Cell, trainings: Trainings, opener: LastCorpus) -> list[Path]:
    """For each seed of that cell's arm. Returns the private runs that the arm has chosen."""
    points = {name: x for name, x in trainings.by_name.items() if x.arm == cell.arm_name}
    tried = {x.point for x in points.values()}
    is_choice = len(tried) > 1 or any(x.is_trial for x in points.values())
    if not (is_choice and (best := cell.best_trial())):
        return []
    folders = [RunFolder(dataclasses.replace(best, seed=seed).folder) for seed in cell.stage.seeds]
    runs = [StoredRun(folder.path) for folder in folders if folder.record.exists()]
    private = [x for x in runs if name_of(x) in trainings.by_name and x.ledger.is_noisy]
    for run in private:
        own = trainings.by_name[name := name_of(run)]
        others = [x for other, x in points.items() if other != name]
        choice = _of_search(best, own, others) if own.is_trial else _of_grid(own, others)
        try:
            require_unheard_dev(cell, run.lineage.names(), opener)
        except UsageError:
            choice = Choice(void="`tune` chose it on dev speakers who may be its clients too")
        _save(run, choice)
    return [run.folder.path for run in private]


def _of_search(best: Cell, own: Training, others: Sequence[Training]) -> Choice:
    """A trial that was extended by hand could have been as long from the start."""
    folders = {"/".join(x.folder.parts[-2:]) for x in best.trials()}
    shapes = {
        (x.start, x.speakers, *(dataclasses.replace(y, rounds=1) for y in x.own))
        for x in (own, *others)
        if x.folder in folders
    }
    if len(shapes) > 1:
        return Choice(void="the trials of its random search did not all spend the same")
    if any(x.folder not in folders for x in others):
        return Choice(void="its study has tried other settings on the same arm before")
    return Choice(trials=best.stage.trials)


def _of_grid(own: Training, others: Sequence[Training]) -> Choice:
    if any(x.is_trial for x in others):
        return Choice(void="a random search on the same arm came before it")
    if not all(x.own for x in others):
        return Choice(void="it was chosen against a run that has no ε")
    spent = spent_by(others, counted=[own.start])
    kinds = dict.fromkeys(x.own for x in others)
    if own.point is None:  # A later seed spends as the winner did, which may have been any point.
        spent += [x for kind in kinds if kind != own.own for x in kind]
    if own.own and not all(can_compose(x.sampling, own.own[0].sampling) for x in spent):
        return Choice(void="it was chosen against a run whose adjacency differs")
    secret = all_secret(x.secret for x in others)
    return Choice(None, tuple(spent), secret, all(x.speakers == own.speakers for x in others))


def _save(run: StoredRun, choice: Choice) -> None:
    """The run's summary and report state it too."""
    if choice != run.ledger.choice:
        save_choice(run.folder, choice)
    ledger = dataclasses.replace(run.ledger, choice=choice)
    if summary := run.folder.read_summary():
        privacy = privacy_summary(ledger, run.recorded.extrapolate)
        if privacy != summary["privacy"]:
            withdraw_report(run.folder.path)
            del summary["format_version"]
            write_json(run.folder.summary, summary | {"privacy": privacy})
