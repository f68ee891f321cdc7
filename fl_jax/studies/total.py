"""The ε of all a study's runs together, which is what choosing among them costs."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from fl_jax.accounting.accountant import account
from fl_jax.accounting.mechanism import Mechanism
from fl_jax.accounting.statement import SEARCHED, all_secret, delta_text, rounded_up, seed_note
from fl_jax.accounting.tuning import Search, total_epsilon
from fl_jax.parts.corpora import LastCorpus
from fl_jax.runs.ledger.lineage import Lineage
from fl_jax.sources.stored_model import digest_at
from fl_jax.sources.stored_run import StoredRun
from fl_jax.studies.cells import arms
from fl_jax.studies.study import Study
from fl_jax.studies.tuning_rules import require_unheard_dev

STILL_RUNNING = "a run of the study was still going on"
_WHILE_HIDDEN = "it holds only while the other trials, and their number, stay unpublished"


def no_total(reason: str) -> dict[str, Any]:
    return {"total_epsilon": None, "total_delta": None, "total_mu": None, "reason": reason}


def total(study: Study) -> dict[str, Any]:
    """Over every run in the folder that used a speaker of a run with noise, finished or not."""
    try:
        runs = runs_in(study.out)
        protected = set().union(*(_names(x) for x in runs if x.ledger.parameters.noise_multiplier))
        return _composed([run for run in runs if protected & _names(run)], study)
    except ValueError as error:  # Such as a damaged run, or cohorts whose adjacencies differ.
        return no_total(str(error))


def runs_in(folder: Path) -> list[StoredRun]:
    """Those of a study's folder that have taken a round, or may be taking one."""
    runs = [StoredRun(record.parent) for record in sorted(folder.glob("*/*/run.json"))]
    return [run for run in runs if run.ledger.rounds_counted or run.folder.is_claimed()]


def accountant_of(accountants: Iterable[str]) -> str:
    return "rdp" if set(accountants) == {"rdp"} else "pld"


def inherited_once(lineages: Iterable[Lineage], counted: Collection[str]) -> list[Mechanism]:
    """What starting models have spent, however many runs began from each, but for `counted`."""
    earlier = {
        (use.run, place, use.mechanism)
        for lineage in lineages
        for place, use in enumerate(lineage.earlier)
        if use.mechanism and use.run not in counted and use in lineage.overlapping()
    }
    return [mechanism for *_, mechanism in earlier]


def total_statement(found: dict[str, Any]) -> str:
    if found["total_epsilon"] is None:
        return f"no ε for all runs together: {found['reason']}"
    figures = f"ε = {rounded_up(found['total_epsilon'])} at δ = {delta_text(found['total_delta'])}"
    if found["total_mu"] is not None:
        figures += f" (μ = {rounded_up(found['total_mu'])})"
    notes = [*found.get("scope", ()), seed_note(found)]
    return "; ".join([f"all runs together: {figures}", *filter(None, notes)])


def _require_accountable_choices(study: Study, runs: Sequence[StoredRun]) -> None:
    """Composition holds for mechanisms that were fixed before any speaker was heard."""
    opener, clients = LastCorpus(), set().union(*map(_names, runs))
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


def _composed(runs: list[StoredRun], study: Study) -> dict[str, Any]:
    if not runs:
        return no_total("no run has noise")
    if any(run.folder.is_claimed() for run in runs):
        return no_total(STILL_RUNNING)
    each = [run.ledger.summary() for run in runs]
    for run, own in zip(runs, each, strict=True):
        if own["epsilon"] is None:
            name = run.folder.path.relative_to(study.out)
            return no_total(f"{name} used the same speakers, and has no ε: {own['reason']}")
    if replaced := _replaced_start(runs):
        name = replaced.relative_to(study.out)
        return no_total(f"{name} was trained anew after a run began from it")
    _require_accountable_choices(study, runs)
    delta = min(own["delta"] for own in each)
    accountant = accountant_of(run.ledger.accountant for run in runs)
    searches, trials = _searches(study, runs)
    folders = {str(run.folder.path.resolve()) for run in runs}
    shown = inherited_once((run.lineage for run in runs), counted=folders)
    shown += [x for run in runs if run not in trials for x in _own_mechanisms(run)]
    scope = dict.fromkeys(clause for own in each for clause in own.get("scope", ()))
    return {
        "total_epsilon": total_epsilon(shown, searches, delta, accountant),
        "total_delta": delta,
        "total_mu": None if searches else account(shown, delta, accountant).mu,
        "secret_seed": all_secret(own["secret_seed"] for own in each),
        "scope": [_WHILE_HIDDEN if clause == SEARCHED else clause for clause in scope],
    }


def _searches(study: Study, runs: Sequence[StoredRun]) -> tuple[list[Search], list[StoredRun]]:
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
            run.folder.last_exported_round() or str(run.folder.path.resolve()) in starts
            for run in trials
            if run.folder.path != best.folder
        )
        if len(mechanisms) == 1 and not has_shown_others:
            ((mechanism,),) = mechanisms
            searches.append(Search(mechanism, cell.stage.trials or 0))
            hidden += trials
    # To compose them one by one would tell their number, which an earlier total kept secret.
    if any(run.lineage.searched and run not in hidden for run in runs):
        raise ValueError(
            "the folder holds trials of a random search that the study no longer describes, or "
            "one that lost has been exported or trained on"
        )
    return searches, hidden


def _replaced_start(runs: list[StoredRun]) -> Path | None:
    """A run's folder that no longer holds the model that another began from. Both have a cost."""
    folders = {str(run.folder.path.resolve()): run.folder.path for run in runs}
    starts = {(run.recorded.init_from, run.record["sources"].get("init_from")) for run in runs}
    for path, digest in starts:
        if path in folders and digest and digest != digest_at("init_from", path):
            return folders[path]
    return None


def _own_mechanisms(run: StoredRun) -> tuple[Mechanism, ...]:
    return run.ledger.own_mechanisms(run.ledger.rounds)


def _names(run: StoredRun) -> set[str]:
    return {*run.lineage.speakers, *run.lineage.aliases}
