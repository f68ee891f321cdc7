"""The ε of all a study's runs together, which is what choosing among them costs."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from fl_jax.privacy.accounting.accountant import account
from fl_jax.privacy.accounting.caveats import with_search_counted
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.privacy.accounting.statement import all_secret, delta_text, rounded_up, seed_note
from fl_jax.runs.corpora import LastCorpus
from fl_jax.runs.stored_run import StoredRun
from fl_jax.studies.cells import arms
from fl_jax.studies.study import Study
from fl_jax.studies.trainings import Training, Trainings, name_of, on_speakers_of, runs_in
from fl_jax.studies.tuning_rules import require_separate_dev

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
        return _composed(runs_in(study.out), study)
    except ValueError as error:  # Such as a damaged run, or cohorts whose adjacencies differ.
        return no_total(str(error))


def accountant_of(accountants: Iterable[str]) -> str:
    return "rdp" if set(accountants) == {"rdp"} else "pld"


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
    """Composition holds for mechanisms that were fixed before any speaker was used."""
    opener = LastCorpus()
    by_folder = {run.folder.path: run for run in runs}
    starting_stages = {stage.init_from for stage in study.stages.values()}
    for cell in arms(study):
        require_separate_dev(cell, clients, opener)
        tried = (by_folder[x.folder] for x in cell.points() if x.folder in by_folder)
        kinds = {run.ledger.own_mechanisms(run.recorded.rounds) for run in tried}
        if len(kinds) > 1 and (len(cell.stage.seeds) > 1 or cell.stage_name in starting_stages):
            raise ValueError(
                f"the points of `tune` in {cell.arm_name} spend different amounts, so what later "
                "runs spend depends on the speakers. Move those keys to `grid`"
            )


def _composed(present: list[StoredRun], study: Study) -> dict[str, Any]:
    if not (clients := [run.lineage for run in present if run.ledger.is_noisy]):
        return no_total("no run has noise")
    clients = list({(x.new_speakers, *x.speakers, *x.aliases): x for x in clients}.values())
    trainings = Trainings.read(study.out)
    trainings.note(present, {})
    own_use = {run: trainings.recognised(Training.of(run).use(None)) for run in present}
    runs = [x for x in present if x.ledger.is_noisy or on_speakers_of(clients, [own_use[x]])]
    if any(run.folder.is_claimed() for run in runs):
        return no_total(STILL_RUNNING)
    each = []
    for run in runs:
        own = run.ledger.guarantee(run.ledger.rounds)
        if own.epsilon is None:
            name = run.folder.path.relative_to(study.out)
            return no_total(f"{name} used the same speakers, and has no ε: {own}")
        each.append(own)
    _require_accountable_choices(study, runs, {n for x in runs for n in own_use[x].names()})
    if any(trainings.by_name[name].is_trial for name in trainings.removed(present, clients)):
        return no_total("a trial of a random search was removed")
    searches, trials = _searches(study, runs, trainings)
    uses = on_speakers_of(clients, trainings.uses(trainings.by_name, set(map(name_of, trials))))
    for use in (use for use in uses if use.mechanism is None):
        return no_total(f"{use.run} used clients without a guarantee, for {use.shaped}")
    spent = [*searches, *(use.mechanism for use in uses if use.mechanism)]
    delta = min(own.delta for own in each)
    found = account(spent, delta, accountant_of(run.ledger.accountant for run in runs))
    chosen = (x for run in runs if run.ledger.choice for x in run.ledger.choice.scope)
    clauses = (*(x for own in each for x in own.scope), *chosen)
    seeds = [*(own.secret_seed for own in each), *(use.secret for use in uses)]
    return {
        "total_epsilon": found.epsilon,
        "total_delta": delta,
        "total_mu": found.mu,
        "secret_seed": all_secret(seeds),
        "scope": with_search_counted(clauses),
    }


def _searches(
    study: Study, runs: Sequence[StoredRun], trainings: Trainings
) -> tuple[list[Mechanism], list[StoredRun]]:
    """The random searches that have shown only their best trial, and all the trials of those."""
    searches, hidden = [], []
    by_folder = {run.folder.path: run for run in runs}
    starts = {x.start for x in trainings.by_name.values() if x.start}
    begun_from = {name for name, x in trainings.by_name.items() if x.model in starts}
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
            run.folder.last_exported_round() or name_of(run) in begun_from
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
