"""From a corpus or a population, and a target ε, to a command and what it will cost."""

import dataclasses
import math
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.bench.dry_run import dry_run
from fl_jax.bench.made_up import COMMON_VOICE, write_index_only
from fl_jax.config.files import load_config
from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.privacy.guarantee import warn_of_large_delta
from fl_jax.studies.choices import Choice, Target
from fl_jax.studies.study import as_override
from fl_jax.training.corpora import open_corpus

_STAND_IN_SPEAKERS = 400
_STAND_IN_COHORT = 64


def advise(
    experiment: str,
    overrides: Sequence[str],
    *,
    epsilon: float,
    population: int | None = None,
    cohort_sizes: Sequence[int] = (),
) -> dict[str, Any]:
    """Without a `population`, it is that of the experiment's corpus."""
    given = [*overrides, *(["data=DIR"] if population else [])]
    config = load_config(experiment, given)
    if config.mode == "central" or config.clipping.kind == "none":
        raise UsageError(f"{experiment} clips no client's update. Plan a private experiment.")
    speakers = population or len(open_corpus(config).train.speakers)
    delta = config.privacy.delta
    if not any(override.startswith("privacy.delta=") for override in overrides):
        delta = min(delta, 10.0 ** -math.ceil(math.log10(max(speakers, 2))))
    warn_of_large_delta(delta, speakers)
    is_asked = any(override.startswith("sampling=") for override in overrides)
    sampling = config.cohort_sampling if is_asked else "poisson"
    target = Target(speakers, epsilon, delta, sampling, config.privacy.accountant)
    chosen, choices = target.choices(config.rounds, cohort_sizes)

    settings = _settings(chosen, target)
    keys = {setting.partition("=")[0] for setting in settings}
    settings = [x for x in given if x.partition("=")[0] not in keys] + settings
    if population:
        cost = _cost_on_a_stand_in(experiment, given, config, chosen, population)
        clauses = {"scope": cost["privacy"].get("scope", ()), "secret_seed": True}
        cost["privacy"] = dataclasses.asdict(chosen.guarantee) | clauses
    else:
        cost = dry_run(experiment, settings)
    wanted = ("seconds", "memory_bytes_per_device", "devices", "device_kind", "privacy")
    return {
        "population": speakers,
        "chosen": _record(chosen),
        "choices": list(map(_record, choices)),
        **{key: cost[key] for key in wanted},
        "command": shlex.join(["fl-jax", "run", experiment, *settings]),
    }


def _settings(choice: Choice, target: Target) -> list[str]:
    settings = {
        "rounds": choice.rounds,
        "cohort_size": choice.cohort_size,
        "sampling": choice.sampling,
        "privacy.noise": choice.noise,
        **({"privacy.separation": choice.separation} if choice.separation > 1 else {}),
        "privacy.epsilon": target.epsilon,
        "privacy.delta": target.delta,
        "privacy.secret_seed": True,
    }
    return [as_override(key, value) for key, value in settings.items()]


def _cost_on_a_stand_in(
    experiment: str, given: Sequence[str], config: Config, choice: Choice, population: int
) -> dict[str, Any]:
    """A dry run on a few made-up speakers like Common Voice's, scaled up."""
    cohort_size = min(choice.cohort_size, _STAND_IN_COHORT)
    splits = {config.splits.dev or "dev": 2, config.splits.test: 2}
    splits |= dict.fromkeys(config.splits.train, _STAND_IN_SPEAKERS)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "data": str(write_index_only(Path(folder), COMMON_VOICE, splits)),
            "out": f"{folder}/run",
            "cohort_size": cohort_size,
            "sampling": "poisson",
            "privacy.noise": "independent",
            "privacy.separation": None,
            "privacy.noise_multiplier": 1,
        }
        cost = dry_run(experiment, [*given, *(as_override(*pair) for pair in settings.items())])
    training = (cost["seconds"] - cost["cache_seconds"]) * choice.cohort_size / cohort_size
    caching = cost["cache_seconds"] * population / (_STAND_IN_SPEAKERS * len(config.splits.train))
    memory = cost["memory_bytes_per_device"] + choice.copies * cost["bytes_per_client"]
    return cost | {"seconds": training + caching, "memory_bytes_per_device": memory}


def _record(choice: Choice) -> dict[str, Any]:
    fields = dataclasses.asdict(choice)
    return fields.pop("guarantee") | fields
