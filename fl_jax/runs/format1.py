"""Makes the ledger of a run that was stored in format 1.

Format 1 kept the noise multiplier and the speakers, and took the rest from config.yaml, which may
have been edited since. Its summary and its log also show what the rounds were, and they decide.
"""

import dataclasses
import math
from typing import Any

from scipy import stats

from fl_jax.privacy.sampling import CohortSampler
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.files import read_lines
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger import IID, Ledger
from fl_jax.runs.lineage import Lineage

_MOST_CHECKED_EPSILONS = 8
_MOST_CHECKED_COHORTS = 5000
# Versions of the accountant differ by less.
_TOLERANCE = 2e-3


def migrated(claimed: Ledger, lineage: Lineage, folder: RunFolder, seed: int) -> Ledger:
    """The ledger that config.yaml has `claimed`, corrected by the run's other files.

    Args:
      seed: What drew the cohorts, unless the seed was secret.
    """
    # Only a secret seed loses rounds. Short of that, nothing shows that the seed was one.
    claimed = dataclasses.replace(claimed, secrecy_recorded=claimed.lost_rounds > 0)
    if not claimed.terms.noise_multiplier:
        return claimed.after(lineage)
    summary, lines = folder.read_summary(), read_lines(folder.metrics, "round")
    if not (summary or lines) and saved_rounds(folder.checkpoints):
        reason = "its metrics.jsonl, which alone shows what its rounds were, is missing or empty"
        return dataclasses.replace(claimed, contradiction=reason)
    # The summary comes first. It too follows config.yaml, though, if that was edited and run.
    accounts = [_as_summarised(claimed, summary["privacy"]), claimed] if summary else [claimed]
    checked = [_checked(ledger.after(lineage), lines, seed) for ledger in accounts]
    return next((ledger for ledger in checked if not ledger.contradiction), checked[0])


def _checked(ledger: Ledger, lines: list[dict[str, Any]], seed: int) -> Ledger:
    if ledger.terms.cohort_size > ledger.terms.population:
        return _contradicted(ledger, "it has fewer clients than a cohort", "cohort_size")
    if not _epsilons_fit(ledger, lines):
        keys = "cohort_size, sampling, partition.kind, privacy.delta or privacy.accountant"
        return _contradicted(ledger, "its metrics.jsonl has other values of ε", keys)
    if not _cohorts_fit(ledger, lines[:_MOST_CHECKED_COHORTS], seed):
        keys = "cohort_size, sampling, seed or privacy.secret_seed"
        return _contradicted(ledger, "its metrics.jsonl has other cohorts", keys)
    return ledger


def _as_summarised(ledger: Ledger, privacy: dict[str, Any]) -> Ledger:
    cohort_size = round(privacy["noise_multiplier"] / privacy["sigma"])
    return dataclasses.replace(
        ledger,
        terms=dataclasses.replace(
            ledger.terms, cohort_size=cohort_size, sampling=privacy["sampling"]
        ),
        delta=privacy["delta"] or ledger.delta,
        # A summary says "rdp" also where PLD was asked for and gave way.
        accountant="pld" if privacy["accountant"] == "pld" else ledger.accountant,
        speakers_are_clients=privacy.get("reason") != IID,
        rounds=privacy.get("rounds_counted", ledger.lost_rounds) - ledger.lost_rounds,
    )


def _epsilons_fit(ledger: Ledger, lines: list[dict[str, Any]]) -> bool:
    stated = [line for line in lines if "epsilon" in line]
    spread_out = stated[:: len(stated) // _MOST_CHECKED_EPSILONS + 1] + stated[-1:]
    for line in spread_out:
        most = ledger.guarantee(line["round"])["epsilon"]
        if most is None or line["epsilon"] is None:
            if most != line["epsilon"]:
                return False
            continue
        # The line may be older than some of the lost rounds.
        least = dataclasses.replace(ledger, lost_rounds=0).guarantee(line["round"])["epsilon"]
        if not least * (1 - _TOLERANCE) <= line["epsilon"] <= most * (1 + _TOLERANCE):
            return False
    return True


def _cohorts_fit(ledger: Ledger, lines: list[dict[str, Any]], seed: int) -> bool:
    """A round logs at most the clients that it drew: one with no usable speech is left out."""
    terms = ledger.terms
    logged = {line["round"]: line["clients"] for line in lines if "clients" in line}
    if terms.sampling == "fixed":
        return all(count <= terms.cohort_size for count in logged.values())
    sampler = CohortSampler(terms.population, terms.cohort_size, seed=seed)
    drawn = {number: len(sampler.draw(number - 1)) for number in logged}
    counts, rate = list(logged.values()), terms.cohort_size / terms.population
    looks_fixed = len(counts) > 1 and set(counts) == {terms.cohort_size}
    if not ledger.secret_seed:
        fewer = all(logged[number] <= drawn[number] for number in logged)
        return logged == drawn or (fewer and not looks_fixed)
    # A secret seed's cohorts are unknown, but not far too large, all alike or the known seed's.
    too_many = stats.binom.sf(sum(counts) - 1, terms.population * len(counts), rate) < 1e-9
    is_unlikely = math.prod(stats.binom.pmf(counts, terms.population, rate)) < 1e-4
    return not too_many and not (is_unlikely and (looks_fixed or logged == drawn))


def _contradicted(ledger: Ledger, evidence: str, keys: str) -> Ledger:
    reason = f"its config.yaml does not describe the rounds taken ({evidence}): {keys} was changed"
    return dataclasses.replace(ledger, contradiction=reason)
