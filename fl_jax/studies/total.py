"""The ε of all a study's runs together, which is what choosing among them costs."""

from pathlib import Path
from typing import Any

from fl_jax.accounting.accountant import account
from fl_jax.accounting.mechanism import Mechanism
from fl_jax.accounting.statement import all_secret, delta_text, rounded_up, seed_note
from fl_jax.sources.stored_model import digest_at
from fl_jax.sources.stored_run import StoredRun

STILL_RUNNING = "a run of the study was still going on"


def no_total(reason: str) -> dict[str, Any]:
    return {"total_epsilon": None, "total_delta": None, "reason": reason}


def total(study: Path) -> dict[str, Any]:
    """Over every run in the folder that used a speaker of a run with noise, finished or not."""
    try:
        runs = [StoredRun(record.parent) for record in sorted(study.glob("*/*/run.json"))]
        runs = [run for run in runs if run.ledger.rounds_counted or run.folder.is_claimed()]
        protected = set().union(*(_names(x) for x in runs if x.ledger.parameters.noise_multiplier))
        return _composed([run for run in runs if protected & _names(run)], study)
    except ValueError as error:  # A damaged run, or cohorts whose adjacencies differ.
        return no_total(str(error))


def total_statement(found: dict[str, Any]) -> str:
    if found["total_epsilon"] is None:
        return f"no ε for all runs together: {found['reason']}"
    figures = f"ε = {rounded_up(found['total_epsilon'])} at δ = {delta_text(found['total_delta'])}"
    return "; ".join(filter(None, [f"all runs together: {figures}", seed_note(found)]))


def _composed(runs: list[StoredRun], study: Path) -> dict[str, Any]:
    if not runs:
        return no_total("no run has noise")
    if any(run.folder.is_claimed() for run in runs):
        return no_total(STILL_RUNNING)
    each = [run.ledger.summary() for run in runs]
    for run, own in zip(runs, each, strict=True):
        if own["epsilon"] is None:
            name = run.folder.path.relative_to(study)
            return no_total(f"{name} used the same speakers, and has no ε: {own['reason']}")
    if replaced := _replaced_start(runs):
        return no_total(f"{replaced.relative_to(study)} was trained anew after a run began from it")
    delta = min(own["delta"] for own in each)
    return {
        "total_epsilon": account(_mechanisms(runs), delta).epsilon,
        "total_delta": delta,
        "secret_seed": all_secret(own["secret_seed"] for own in each),
    }


def _replaced_start(runs: list[StoredRun]) -> Path | None:
    """A run's folder that no longer holds the model that another began from. Both have a cost."""
    folders = {str(run.folder.path.resolve()): run.folder.path for run in runs}
    starts = {(run.recorded.init_from, run.record["sources"].get("init_from")) for run in runs}
    for path, digest in starts:
        if path in folders and digest and digest != digest_at("init_from", path):
            return folders[path]
    return None


def _mechanisms(runs: list[StoredRun]) -> list[Mechanism]:
    """A starting model counts once, however many runs began from it."""
    counted = {str(run.folder.path.resolve()) for run in runs}
    earlier = {
        (use.run, place, use.mechanism)
        for run in runs
        for place, use in enumerate(run.lineage.earlier)
        if use.mechanism and use.run not in counted and use in run.lineage.overlapping()
    }
    own = [each for run in runs for each in run.ledger.own_mechanisms(run.ledger.rounds)]
    return [*(mechanism for *_, mechanism in earlier), *own]


def _names(run: StoredRun) -> set[str]:
    return {*run.lineage.speakers, *run.lineage.aliases}
