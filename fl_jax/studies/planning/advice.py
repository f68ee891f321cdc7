"""From a corpus or a population, and a target ε, to a command and what it will cost."""

import contextlib
import dataclasses
import logging
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.config.files import run_name, shipped_names
from fl_jax.config.overrides import as_override
from fl_jax.config.settings import Config
from fl_jax.cores import use_cpu_cores
from fl_jax.errors import UsageError
from fl_jax.federated.diagnostics import imbalance
from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.privacy.accounting.mechanism import (
    USUAL_BITS,
    delta_within,
    usual_sampling,
    warn_of_large_delta,
)
from fl_jax.progress import working_on
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import with_public_population
from fl_jax.runs.resuming import continued, load_experiment
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.studies.planning.choices import Choice, Target
from fl_jax.training.bench.made_up import COMMON_VOICE, write_index_only
from fl_jax.training.dry_run.costs import dry_run
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)

_CHOSEN_HERE = (
    "max_cohort_share",
    "privacy.epsilon",
    "privacy.sigma",
    "privacy.noise_multiplier",
    "privacy.separation",
)
_STAND_IN_SPEAKERS = 400
_MOST_TRIAL_COHORT = 64
# Every model in docs/results.md learnt under less.
_MOST_KNOWN_NOISE = 0.05
# On dev in the study of imbalance, `dim` won from 1.6 upwards, and not at 1.1.
_LEAST_IMBALANCE_FOR_DIM = 1.5
_CLIPPING = {
    "global": {"clipping.kind": "global"},
    "dim": {"clipping.kind": "per_layer", "clipping.split": "dim"},
}


def advise(
    experiment: str,
    overrides: Sequence[str],
    *,
    epsilon: float,
    population: int | None = None,
    cohort_sizes: Sequence[int] = (),
    on_choices: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Without a `population`, it is that of the experiment's corpus."""
    given = [*overrides, *(["data=DIR"] if population else [])]
    config, asked = load_experiment(experiment, given), set(map(_key, overrides))
    if config.mode == "central" or config.clipping.kind == "none":
        raise UsageError(f"{experiment} clips no client's update. Plan a private experiment.")
    if clashing := asked.intersection(_CHOSEN_HERE):
        raise UsageError(f"The plan sets {min(clashing)} from --epsilon. Leave it out.")
    use_cpu_cores(config.devices)
    noise = config.privacy.noise if "privacy.noise" in asked else None
    is_asked = "sampling" in asked and config.sampling != "auto"
    sampling = config.sampling if is_asked else usual_sampling(noise or "independent")
    setup = None if population else _trial_setup(experiment, given, sampling)
    if setup is None:
        with _on_a_stand_in(given, config) as trial:
            _require_epsilon(_trial_setup(experiment, trial, "poisson"))
    elif (ledger := setup.ledger).inherited_void == Reason.LOOKS_SPLIT:
        log.warning(
            "This corpus has no ε: %s. The command needs that one as DIR.", Reason.LOOKS_SPLIT
        )
        population = len(setup.corpus.train.speakers)
        given = _overridden(given, {"data": "DIR"})
    else:
        _require_epsilon(setup)
    canaries = config.canaries.speakers
    speakers = population + canaries if population else ledger.parameters.population
    delta = config.privacy.delta_for(speakers)
    if "privacy.delta" not in asked:
        delta = delta_within(speakers, delta)
    warn_of_large_delta(delta, speakers)
    inherited = () if population else ledger.inherited
    accountant = config.privacy.accountant
    target = Target(speakers, epsilon, delta, sampling, accountant, noise, inherited, canaries)
    sizes = [*cohort_sizes, *([config.cohort_size] if "cohort_size" in asked else [])]
    chosen, choices = target.choices(config.rounds, sizes)
    if chosen.noise_left > _MOST_KNOWN_NOISE:
        log.warning(
            "At σ_DP = %.2g, the model may end worse than its start. Less noise takes more "
            "speakers, a larger cohort or a larger ε.",
            chosen.noise_left,
        )
    found = {"population": speakers, "canaries": canaries, "chosen": _record(chosen)}
    found["choices"] = list(map(_record, choices))
    if on_choices:
        on_choices(found)

    planned = _settings(chosen, target)
    clipping = _advice_on_clipping(setup) if setup else None
    if clipping and _leaves_clipping_open(experiment, config, asked):
        planned |= _CLIPPING[clipping["use"]]
    if config.privacy.separation:  # The experiment's own went with its own mechanism.
        planned.setdefault("privacy.separation", None)
    if config.privacy.secret_seed is False and "privacy.secret_seed" not in asked:
        planned["privacy.secret_seed"] = True
    settings = _overridden(given, planned)
    if "out" not in asked and _is_taken(experiment, settings):
        name = run_name(Path(str(config.out)).name, settings)
        settings.append(as_override("out", str(Path(str(config.out)).with_name(name))))
    if not population:
        cost = dry_run(experiment, settings)
    elif setup:
        cost = _scaled_cost(experiment, overrides, population, chosen, population)
    else:
        with _on_a_stand_in(given, config) as trial:
            cost = _scaled_cost(experiment, trial, _STAND_IN_SPEAKERS, chosen, population)
    wanted = ("seconds", "memory_bytes_per_device", "devices", "device_kind", "privacy")
    return {
        **found,
        "clipping": clipping,
        **{key: cost[key] for key in wanted},
        "command": shlex.join(["fl-jax", "run", experiment, *settings]),
    }


def _advice_on_clipping(setup: Experiment) -> dict[str, Any] | None:
    """None without a starting model and public speakers. It reads no client, so it costs no ε."""
    if not (setup.config.init_from and setup.corpus.public):
        return None
    with working_on("training the public speakers"):
        layers = setup.public_round.diagnose().values()
    found = imbalance(*(np.array([x[key] for x in layers]) for key in ("size", "update_norm")))
    use = "dim" if found >= _LEAST_IMBALANCE_FOR_DIM else "global"
    return None if np.isnan(found) else {"imbalance": found, "use": use}


def _leaves_clipping_open(experiment: str, config: Config, asked: set[str]) -> bool:
    """A rule that the user chose stays, whether in a file or on the command line."""
    is_plain = config.clipping.kind in ("global", "per_layer") and not config.clipping.budgets
    is_chosen = any(key.startswith("clipping.") and key != "clipping.bound" for key in asked)
    return experiment in shipped_names() and is_plain and not is_chosen


def _is_taken(experiment: str, settings: Sequence[str]) -> bool:
    """Whether its `out` holds another experiment, as that of a run's config.yaml does."""
    config = load_experiment(experiment, settings)
    try:
        continued(RunFolder(str(config.out)), config)
    except UsageError:
        return True
    return False


def _settings(choice: Choice, target: Target) -> dict[str, Any]:
    return {
        "rounds": choice.rounds,
        "cohort_size": choice.cohort_size,
        "sampling": choice.sampling,
        "privacy.noise": choice.noise,
        **({"privacy.separation": choice.separation} if choice.separation > 1 else {}),
        "privacy.epsilon": target.epsilon,
        "privacy.delta": target.delta,
    }


def _trial_settings(folder: str, cohort_size: int, sampling: str) -> dict[str, Any]:
    """Settings that any corpus can bear, to learn what does not depend on them."""
    return {
        "out": f"{folder}/run",
        "cohort_size": cohort_size,
        "sampling": sampling,
        "privacy.noise": "independent",
        "privacy.bits": USUAL_BITS,
        "privacy.separation": None,
        "privacy.noise_multiplier": 0.09,  # An adaptive bound takes under a tenth of the cohort.
        "privacy.accountant": "rdp",
    }


def _trial_setup(experiment: str, given: Sequence[str], sampling: str) -> Experiment:
    """Its ledger knows the population, and what a starting model has spent."""
    with tempfile.TemporaryDirectory() as folder:
        settings = _overridden(given, _trial_settings(folder, 1, sampling))
        config = load_experiment(experiment, settings)
        out = RunFolder(str(config.out))
        return Experiment.of(continued(out, config), out, is_trial=True)


@contextlib.contextmanager
def _on_a_stand_in(given: Sequence[str], config: Config) -> Iterator[list[str]]:
    """The settings, with a few made-up speakers like Common Voice's."""
    if config.init_from and StoredModel(config.init_from).speaker_uses():
        raise UsageError(f"{config.init_from} may have used the same speakers. Plan with --data.")
    each = _STAND_IN_SPEAKERS // len(config.splits.train)
    splits = {config.splits.dev or "dev": 2, config.splits.test: 2}
    splits |= dict.fromkeys(config.splits.train, each)
    with tempfile.TemporaryDirectory() as folder:
        write_index_only(Path(folder), COMMON_VOICE, splits)
        yield _overridden(given, {"data": folder})


def _scaled_cost(
    experiment: str, given: Sequence[str], tried_on: int, choice: Choice, population: int
) -> dict[str, Any]:
    """From a dry run on another corpus than the planned command's, of `tried_on` speakers."""
    tried_cohort = min(_MOST_TRIAL_COHORT, tried_on)
    with tempfile.TemporaryDirectory() as folder:
        settings = _trial_settings(folder, tried_cohort, "poisson")
        cost = dry_run(experiment, _overridden(given, settings))
    training = (cost["seconds"] - cost["cache_seconds"]) * choice.cohort_size / tried_cohort
    buffers = choice.copies * cost["bytes_per_client"]
    clauses = {"scope": cost["privacy"].get("scope", ()), "secret_seed": True}
    clauses["adjacency"] = with_public_population(choice.guarantee.adjacency)
    return cost | {
        "seconds": training + cost["cache_seconds"] * population / tried_on,
        "memory_bytes_per_device": cost["memory_bytes_per_device"] + buffers,
        "privacy": dataclasses.asdict(choice.guarantee) | clauses,
    }


def _require_epsilon(setup: Experiment) -> None:
    if (privacy := setup.ledger.guarantee(1).to_json())["epsilon"] is None:
        raise UsageError(f"This experiment would have no ε: {privacy['reason']}.")


def _overridden(given: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    kept = [override for override in given if _key(override) not in settings]
    return kept + [as_override(key, value) for key, value in settings.items()]


def _key(override: str) -> str:
    return override.partition("=")[0]


def _record(choice: Choice) -> dict[str, Any]:
    fields = dataclasses.asdict(choice)
    return fields.pop("guarantee") | fields
