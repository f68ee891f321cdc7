"""Opens a ledger from the settings, and states what one holds."""

import dataclasses
from typing import Any

from fl_jax.config.settings import Config, Extrapolate, Privacy
from fl_jax.errors import users_mistake
from fl_jax.privacy.accounting.mechanism import PrivacyParameters, warn_of_large_delta
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.lineage import Lineage


def blank_ledger(config: Config, parameters: PrivacyParameters, lineage: Lineage) -> Ledger:
    """Before the first round. From then on, the ledger stands and the settings do not."""
    return Ledger(
        parameters,
        delta=config.privacy.delta_for(parameters.population),
        accountant=config.privacy.accountant,
        target=config.privacy.epsilon,
        speakers_are_clients=config.partition.kind == "speaker",
        secret_seed=config.privacy.secret_seed is not False,
    ).after(lineage)


def noise_multiplier(settings: Privacy, ledger: Ledger, rounds: int) -> float:
    """z, from whichever form of it is set. A target also covers what `ledger` has inherited."""
    if settings.epsilon is not None:
        return ledger.noise_for(settings.epsilon, rounds)
    return settings.noise_multiplier or (settings.sigma or 0.0) * ledger.parameters.cohort_size


def privacy_summary(ledger: Ledger, larger: Extrapolate) -> dict[str, Any]:
    """The run's own guarantee and, apart from it, any extrapolation."""
    with users_mistake():
        summary = ledger.summary()
        if summary["epsilon"] is not None and larger.population and larger.cohort_size:
            summary["extrapolated"] = ledger.extrapolated(**dataclasses.asdict(larger))
    return summary


def warn_of_large_deltas(ledger: Ledger, larger: Extrapolate) -> None:
    summary = privacy_summary(ledger, larger)
    if summary["epsilon"] is not None:
        warn_of_large_delta(ledger.delta, ledger.parameters.population)
    if extrapolated := summary.get("extrapolated"):
        warn_of_large_delta(extrapolated["delta"], extrapolated["population"])
