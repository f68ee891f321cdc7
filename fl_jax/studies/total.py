"""The ε of all a study's runs together, which is what choosing among them costs."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from fl_jax.accounting.accountant import account
from fl_jax.accounting.mechanism import Mechanism
from fl_jax.accounting.statement import (
    SEARCHED,
    WHILE_HIDDEN,
    all_secret,
    delta_text,
    rounded_up,
    seed_note,
)
from fl_jax.data.recordings import same_in
from fl_jax.parts.corpora import LastCorpus
from fl_jax.runs.ledger.lineage import Lineage
from fl_jax.runs.ledger.recordings_file import load_recordings
from fl_jax.sources.stored_model import digest_at
from fl_jax.sources.stored_run import StoredRun
from fl_jax.studies.cells import arms
from fl_jax.studies.study import Study
from fl_jax.studies.trainings import Trainings, runs_in, spent_by
from fl_jax.studies.tuning_rules import require_unheard_dev

STILL_RUNNING = "a run of the study was still going on"
_OTHER_TRIALS = (
    "the folder holds trials of a random search that the study no longer describes, or one that "
    "lost has been exported or trained on"
)


def no_total(reason: str) -> dict[str, Any]:
    return {"total_epsilon": None, "total_delta": None, "total_mu": None, "reason": reason}


def total(study: Study) -> dict[str, Any]:
    """Over every run that used a speaker of a run with noise, finished or not, and there or not."""
    try:
        runs = runs_in(study.out)
        protected = _protected(runs)
        for run in runs:
            for use in run.lineage.earlier:
                if use.mechanism is None and protected & use.names():
                    name = run.folder.path.relative_to(study.out)
                    return no_total(f"{name} used clients without a guarantee, for {use.shaped}")
        return _composed([run for run in runs if protected & run.lineage.names()], study, protected)
    except ValueError as error:  # Such as a damaged run, or cohorts whose adjacencies differ.
        return no_total(str(error))


def _protected(runs: Sequence[StoredRun]) -> set[str]:
    """The clients of the runs with noise, by the names that any of the study's corpora has."""
    names = set[str]().union(*(run.lineage.names() for run in runs if run.ledger.is_noisy))
    unlike = {(x.record["corpus"]["fingerprint"], *x.recorded.splits.train): x for x in runs}
    heard = (each for run in unlike.values() for each in load_recordings(run.folder))
    corpora = {(each.corpus, *each.speakers): each for each in heard}
    pairs = (same_in(*two) for two in itertools.permutations(corpora.values(), 2))
    return names | {other for each in pairs for name, other in each if name in names}


def accountant_of(accountants: Iterable[str]) -> str:
    return "rdp" if set(accountants) == {"rdp"} else "pld"


def inherited_once(lineages: Sequence[Lineage], counted: Collection[str]) -> list[Mechanism]:
    """What starting models have spent, however many runs began from each, but for `counted`."""
    clients, earlier = set[str]().union(*(lineage.names() for lineage in lineages)), {}
    for lineage in lineages:
        overlapping = lineage.overlapping()
        for place, use in enumerate(lineage.earlier):
            counts = use in overlapping or clients & use.names()
            if use.mechanism and counts and use.run not in counted:
                earlier[use.run, place, use.mechanism] = use.mechanism
    return list(earlier.values())


def total_statement(found: dict[str, Any]) -> str:
    if found["total_epsilon"] is None:
        return f"no ε for all runs together: {found['reason']}"
    figures = f"ε = {rounded_up(found['total_epsilon'])} at δ = {delta_text(found['total_delta'])}"
    if found["total_mu"] is not None:
        figures += f" (μ = {rounded_up(found['total_mu'])})"
    notes = [*found.get("scope", ()), seed_note(found)]
    return "; ".join([f"all runs together: {figures}", *filter(None, notes)])


def _require_accountable_choices(
    study: Study, runs: Sequence[StoredRun], clients: set[str]
) -> None:
    """Composition holds for mechanisms that were fixed before any speaker was heard."""
    opener = LastCorpus()
    by_folder = {run.folder.path: run for run in runs}
    starting_stages = {stage.init_from for stage in study.stages.values()}
    for cell in arms(study):
        require_unheard_dev(cell, clients, opener)
        tried = (by_folder[x.folder] for x in cell.points() if x.folder in by_folder)
        kinds = {run.ledger.own_mechanisms(run.recorded.rounds) for run in tried}
        if len(kinds) > 1 and (len(cell.stage.seeds) > 1 or cell.stage_name in starting_stages):
            raise ValueError(
                f"the points of `tune` in {cell.arm_name} spend different amounts, so what later "
                "runs spend depends on the speakers. Move those keys to `grid`"
            )


def _composed(runs: list[StoredRun], study: Study, protected: set[str]) -> dict[str, Any]:
    if not runs:
        return no_total("no run has noise")
    if any(run.folder.is_claimed() for run in runs):
        return no_total(STILL_RUNNING)
    each = [run.ledger.guarantee(run.ledger.rounds) for run in runs]
    for run, own in zip(runs, each, strict=True):
        if own["epsilon"] is None:
            name = run.folder.path.relative_to(study.out)
            return no_total(f"{name} used the same speakers, and has no ε: {own['reason']}")
    if replaced := _replaced_start(runs):
        name = replaced.relative_to(study.out)
        return no_total(f"{name} was trained anew after a run began from it")
    _require_accountable_choices(study, runs, protected)
    removed = Trainings.read(study.out).removed(runs)
    if any(training.is_trial for training in removed):
        return no_total("a trial of a random search was removed")
    searches, trials = _searches(study, runs)
    folders = {name for run in runs for name in _places(run)}
    spent = inherited_once([run.lineage for run in runs], counted=folders) + searches
    spent += [x for run in runs if run not in trials for x in _own_mechanisms(run)]
    spent += spent_by(removed, counted=(run.record["sources"].get("init_from") for run in runs))
    delta = min(own["delta"] for own in each)
    found = account(spent, delta, accountant_of(run.ledger.accountant for run in runs))
    clauses = (x for own in each for x in own.get("scope", ()))
    seeds = [*(own["secret_seed"] for own in each), *(x.secret for x in removed)]
    return {
        "total_epsilon": found.epsilon,
        "total_delta": delta,
        "total_mu": found.mu,
        "secret_seed": all_secret(seeds),
        "scope": list(dict.fromkeys(WHILE_HIDDEN if x == SEARCHED else x for x in clauses)),
    }


def _searches(study: Study, runs: Sequence[StoredRun]) -> tuple[list[Mechanism], list[StoredRun]]:
    """The random searches that have shown only their best trial, and all the trials of those."""
    searches, hidden = [], []
    by_folder = {run.folder.path: run for run in runs}
    starts = {run.recorded.init_from for run in runs}
    for cell in (cell for cell in arms(study) if cell.stage.searches(cell.arm)):
        trials = [by_folder[x.folder] for x in cell.trials() if x.folder in by_folder]
        if not trials:
            continue
        if not (best := cell.best_trial()):
            raise ValueError(f"the trials of {cell.arm_name} have not all ended")
        # One that diverged has stopped early, and counts as the whole run that it could have been.
        rounds = best.planned().rounds
        mechanisms = {run.ledger.own_mechanisms(max(rounds, run.ledger.rounds)) for run in trials}
        has_shown_others = any(
            run.folder.last_exported_round() or _places(run) & starts
            for run in trials
            if run.folder.path != best.folder
        )
        if len(mechanisms) == 1 and not has_shown_others:
            ((mechanism,),) = mechanisms
            searches.append(dataclasses.replace(mechanism, trials=cell.stage.trials))
            hidden += trials
    # To compose them one by one would tell their number, which an earlier total kept secret.
    if any(run.lineage.searched and run not in hidden for run in runs):
        raise ValueError(_OTHER_TRIALS)
    return searches, hidden


def _replaced_start(runs: list[StoredRun]) -> Path | None:
    """A run's folder that no longer holds the model that another began from. Both have a cost."""
    folders = {name: run.folder.path for run in runs for name in _places(run)}
    starts = {(run.recorded.init_from, run.record["sources"].get("init_from")) for run in runs}
    for path, digest in starts:
        if path in folders and digest and digest != digest_at("init_from", str(folders[path])):
            return folders[path]
    return None


def _own_mechanisms(run: StoredRun) -> tuple[Mechanism, ...]:
    return run.ledger.own_mechanisms(run.ledger.rounds)


def _places(run: StoredRun) -> set[str]:
    """As other runs' records may name it: the study's folder may have moved."""
    return {str(run.folder.path.resolve()), str(run.recorded.out)}
