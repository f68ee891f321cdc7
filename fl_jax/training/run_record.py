"""What a run records at its start, and whether a later command is the same experiment."""

import dataclasses
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

from fl_jax.config.files import flatten, load_config, to_yaml
from fl_jax.config.settings import Config, Hosts
from fl_jax.data_prep.corpus import read_report
from fl_jax.errors import UsageError
from fl_jax.runs.folder import RunFolder, write_json, write_whole
from fl_jax.training.corpora import corpus_folder
from fl_jax.training.experiment import Experiment
from fl_jax.training.tokenizers import save_tokenizer

# These change where or how fast a run goes, or how often it is looked at, but not its weights.
_FREE_KEYS = (
    "out",
    "data",
    "rounds",
    "devices",
    "extrapolate",
    "evaluation",
    "diagnostics",
    "checkpoint",
    "speed",
    "hosts",
    "model.remat",
    "model.attention",
)
_PACKAGES = ("fl-jax", "jax", "jaxlib", "flax", "optax", "dp-accounting", "numpy")


def continued(folder: RunFolder, config: Config) -> Config:
    """`config` with its open settings fixed, as they were at the start if the run has begun."""
    if not folder.has_begun():
        return _resolved(config, config.rounds)
    record = folder.read_record()
    config = _resolved(config, record["planned_rounds"])
    before = defining_settings(load_config(folder.config))
    changes = [
        f"{key} was {before[key]} and is now {value}"
        for key, value in defining_settings(config).items()
        if value != before[key]
    ]
    if changes:
        raise UsageError(
            f"{folder.path} holds another experiment: {'; '.join(changes)}.\n"
            "Undo that to resume, or choose another `out`."
        )
    return config


def has_finished(folder: RunFolder, config: Config) -> bool:
    """Whether the folder's summary is the one that `config` would end with."""
    if not (summary := folder.read_summary()):
        return False
    try:
        continued(folder, config)
    except UsageError:
        return False
    corpus = read_report(corpus_folder(config))
    return (
        summary["rounds"] == config.rounds
        and load_config(folder.config).extrapolate == config.extrapolate
        and folder.read_record()["corpus"]["fingerprint"] == corpus["fingerprint"]
    )


def defining_settings(config: Config) -> dict[str, Any]:
    """The settings that make an experiment the one it is."""
    settings = flatten(dataclasses.asdict(config))
    return {key: value for key, value in settings.items() if not key.startswith(_FREE_KEYS)}


def write_start(folder: RunFolder, experiment: Experiment) -> None:
    """Writes run.json last, so that the other files are there whenever it is."""
    corpus = {key: experiment.corpus.report[key] for key in ("kind", "synthetic", "fingerprint")}
    record = folder.read_record() if folder.has_begun() else {}
    if record.setdefault("corpus", corpus) != corpus:
        raise UsageError(
            f"{folder.path} was trained on another corpus than this `data`. "
            "Give that corpus to resume, or choose another `out`."
        )
    record.setdefault("planned_rounds", experiment.config.rounds)
    if experiment.seed_model:
        record.setdefault("seed_round", experiment.seed_model.round)
    setting = _environment(experiment)
    if setting not in record.setdefault("environments", []):
        record["environments"].append(setting)
    save_tokenizer(folder, experiment.tokenizer)
    experiment.ledger.save(folder)
    if experiment.budgets:
        write_json(folder.budgets, {"budgets": experiment.budgets})
    write_whole(folder.config, to_yaml(experiment.config))
    write_json(folder.record, record)


def _resolved(config: Config, planned_rounds: int) -> Config:
    """A config that means the same from any working directory, and however long it then runs."""
    server = config.server
    if server.decay == "cosine" and server.decay_period is None:
        period = max(planned_rounds - server.decay_start, 1)
        server = dataclasses.replace(server, decay_period=period)
    return dataclasses.replace(
        _with_absolute(config, "data", "out", "init_from"),
        server=server,
        hosts=Hosts(),
        sampling=config.cohort_sampling,
        tokenizer=_with_absolute(config.tokenizer, "text", "model"),
    )


def _with_absolute(section: Any, *keys: str) -> Any:
    paths = {key: getattr(section, key) for key in keys}
    absolute = {key: str(Path(path).expanduser().resolve()) for key, path in paths.items() if path}
    return dataclasses.replace(section, **absolute)


def _environment(experiment: Experiment) -> dict[str, Any]:
    installed = {d.name.lower().replace("_", "-"): d for d in importlib.metadata.distributions()}
    return {
        "python": platform.python_version(),
        "packages": {name: installed[name].version for name in _PACKAGES if name in installed},
        "system": platform.platform(),
        "devices": experiment.mesh.size,
        "device_kind": experiment.mesh.local_devices[0].device_kind,
    }
