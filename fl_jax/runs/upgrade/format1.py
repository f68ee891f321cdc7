"""Makes the settings and the ledger of a run that was stored in format 1.

Format 1 kept the noise multiplier and the speakers, and took the rest from config.yaml, which may
have been edited since. Its summary and its log also show what the rounds were, and they decide.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any

from scipy import stats

from fl_jax.config.files import load_config
from fl_jax.config.settings import Config
from fl_jax.config.values import to_yaml
from fl_jax.config.yaml_text import read_yaml
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting.caveats import Reason, Scope
from fl_jax.privacy.accounting.mechanism import PrivacyParameters
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.seeds import run_seed
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.files import DamagedFile, read_lines
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.lineage import Lineage
from fl_jax.runs.upgrade import lost_rounds

_MOST_CHECKED_EPSILONS = 8
_MOST_CHECKED_COHORTS = 5000
# Versions of the accountant differ by less.
_TOLERANCE = 2e-3
_ONE_NAME = (
    f"{Scope.ONE_NAME}, and the corpus looks as if one person is split into several "
    "(`fl-jax prepare --speaker-map` joins them)"
)


def config_lines(folder: RunFolder) -> list[str]:
    # A file that was cut short would be filled with defaults. `speed` is its last section.
    if not folder.config.exists() or not read_yaml(folder.config).get("speed"):
        raise DamagedFile(folder.config)
    return to_yaml(load_config(folder.config)).split("\n")


def has_its_own_out(folder: RunFolder, given: Config, has_corpus_moved: bool) -> bool:
    """Format 1 has no record of `out` that an edit leaves alone."""
    here, out = folder.path.resolve(), Path(str(given.out)).expanduser().resolve()
    summary = folder.read_summary()
    if summary and Path(summary["out"]).name not in (out.name, "", ".."):
        return False
    if out == here or has_corpus_moved:
        return True
    raise UsageError(
        f"{folder.config} names another folder than its own, and does not show whether it "
        f"was moved or edited.\nAdd out={folder.path} to go on there, or out={out}."
    )


def ledger(content: dict[str, Any], lineage: Lineage, folder: RunFolder, config: Config) -> Ledger:
    """The one that `config` claims, corrected by the run's other files."""
    population, privacy, lost = len(lineage.speakers), config.privacy, content["lost_rounds"]
    z = content["noise_multiplier"]
    claimed = Ledger(
        PrivacyParameters(population, config.cohort_size, config.cohort_sampling, None, z),
        privacy.delta_for(population),
        privacy.accountant,
        privacy.epsilon,
        speakers_are_clients=config.partition.kind == "speaker",
        secret_seed=bool(privacy.secret_seed),
        # Only a secret seed lost rounds. Short of that, nothing shows that the seed was one.
        secrecy_recorded=lost > 0,
        repeated_rounds=(lost,) if lost else (),
    )
    seed = run_seed(config.seed, generation=len(lineage.earlier))
    with users_mistake(f"{folder.path}: "):
        # Like later formats, it keeps its ε where the corpus looks split, and says so.
        found = _corrected(claimed, dataclasses.replace(lineage, looks_split=False), folder, seed)
    return dataclasses.replace(found, scope=found.scope + (_ONE_NAME,) * lineage.looks_split)


def _corrected(claimed: Ledger, lineage: Lineage, folder: RunFolder, seed: int) -> Ledger:
    """`seed` drew the cohorts, unless the seed was secret."""
    if not claimed.parameters.noise_multiplier:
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
    if ledger.parameters.cohort_size > ledger.parameters.population:
        return _contradicted(ledger, "it has fewer clients than a cohort", "cohort_size")
    repeats = lost_rounds.as_mechanisms(ledger.parameters.mechanism(1), ledger.repeated_rounds)
    ledger = dataclasses.replace(ledger, repeats=tuple(repeats))
    if not _epsilons_fit(ledger, lines):
        keys = "cohort_size, sampling, partition.kind, privacy.delta or privacy.accountant"
        return _contradicted(ledger, "its metrics.jsonl has other values of ε", keys)
    if not _cohorts_fit(ledger, lines[:_MOST_CHECKED_COHORTS], seed):
        keys = "cohort_size, sampling, seed or privacy.secret_seed"
        return _contradicted(ledger, "its metrics.jsonl has other cohorts", keys)
    return ledger


def _as_summarised(ledger: Ledger, privacy: dict[str, Any]) -> Ledger:
    cohort_size = round(privacy["noise_multiplier"] / privacy["sigma"])
    lost = sum(ledger.repeated_rounds)
    return dataclasses.replace(
        ledger,
        parameters=dataclasses.replace(
            ledger.parameters, cohort_size=cohort_size, sampling=privacy["sampling"]
        ),
        delta=privacy["delta"] or ledger.delta,
        # A summary says "rdp" also where PLD was asked for and gave way.
        accountant="pld" if privacy["accountant"] == "pld" else ledger.accountant,
        speakers_are_clients=privacy.get("reason") != Reason.IID,
        rounds=privacy.get("rounds_counted", lost) - lost,
    )


def _epsilons_fit(ledger: Ledger, lines: list[dict[str, Any]]) -> bool:
    stated = [line for line in lines if "epsilon" in line]
    spread_out = stated[:: len(stated) // _MOST_CHECKED_EPSILONS + 1] + stated[-1:]
    for line in spread_out:
        most = ledger.guarantee(line["round"]).epsilon
        if most is None or line["epsilon"] is None:
            if most != line["epsilon"]:
                return False
            continue
        # The line may be older than some of the lost rounds.
        least = dataclasses.replace(ledger, repeats=()).guarantee(line["round"]).epsilon
        assert least is not None
        if not least * (1 - _TOLERANCE) <= line["epsilon"] <= most * (1 + _TOLERANCE):
            return False
    return True


def _cohorts_fit(ledger: Ledger, lines: list[dict[str, Any]], seed: int) -> bool:
    """A round logs at most the clients that it drew: one with no usable speech is left out."""
    parameters = ledger.parameters
    logged = {line["round"]: line["clients"] for line in lines if "clients" in line}
    if parameters.sampling == "fixed":
        return all(count <= parameters.cohort_size for count in logged.values())
    sampler = CohortSampler(parameters.population, parameters.cohort_size, seed=seed)
    drawn = {number: len(sampler.draw(number - 1)) for number in logged}
    counts, rate = list(logged.values()), parameters.cohort_size / parameters.population
    looks_fixed = len(counts) > 1 and set(counts) == {parameters.cohort_size}
    if not ledger.secret_seed:
        fewer = all(logged[number] <= drawn[number] for number in logged)
        return logged == drawn or (fewer and not looks_fixed)
    # A secret seed's cohorts are unknown, but not far too large, all alike or the known seed's.
    too_many = stats.binom.sf(sum(counts) - 1, parameters.population * len(counts), rate) < 1e-9
    is_unlikely = math.prod(stats.binom.pmf(counts, parameters.population, rate)) < 1e-4
    return not too_many and not (is_unlikely and (looks_fixed or logged == drawn))


def _contradicted(ledger: Ledger, evidence: str, keys: str) -> Ledger:
    reason = f"its config.yaml does not describe the rounds taken ({evidence}): {keys} was changed"
    return dataclasses.replace(ledger, contradiction=reason)
