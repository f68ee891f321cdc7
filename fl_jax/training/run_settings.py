"""Whether a command is the experiment that a folder holds, and its settings if it goes on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.config.files import load_config
from fl_jax.config.settings import Config, Hosts
from fl_jax.config.values import to_settings
from fl_jax.data.corpus import read_report
from fl_jax.errors import UsageError
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.runs.folder import RunFolder
from fl_jax.training.corpora import corpus_folder
from fl_jax.training.sources import SOURCE_KEYS, digest_at
from fl_jax.training.stored_run import StoredRun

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


def load_experiment(experiment: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`load_config`. A run's own config.yaml stands for the folder that it now lies in."""
    config, path = load_config(experiment, overrides), Path(experiment).expanduser()
    folder = RunFolder(path.parent)
    if path != folder.config or not (folder.record.exists() or folder.ledger.exists()):
        return config
    stored = StoredRun(folder.path)
    is_overridden = any(override.partition("=")[0].strip() == "out" for override in overrides)
    if not is_overridden and _has_its_own_out(stored, config):
        config = dataclasses.replace(config, out=str(folder.path))
    return stored.with_paths_followed(config)


def _has_its_own_out(stored: StoredRun, config: Config) -> bool:
    """Whether `out` is as the run wrote it, though the folder may have moved since."""
    if "config" in stored.record:
        return config.out == stored.recorded.out
    # Format 1 has no record of `out` that an edit leaves alone.
    here, out = stored.folder.path.resolve(), Path(str(config.out)).expanduser().resolve()
    summary = stored.folder.read_summary()
    if summary and Path(summary["out"]).name not in (out.name, "", ".."):
        return False
    if out == here or stored.config.data != stored.recorded.data:  # Its corpus moved with it.
        return True
    raise UsageError(
        f"{stored.folder.config} names another folder than its own, and does not show whether it "
        f"was moved or edited.\nAdd out={stored.folder.path} to go on there, or out={out}."
    )


def continued(folder: RunFolder, config: Config) -> Config:
    """`config` with its open settings fixed, as they were at the start if the run has begun."""
    if not folder.has_begun():
        return _resolved(config, config.rounds)
    stored = StoredRun(folder.path)
    stored.require_consistent()
    config = _resolved(config, stored.record["planned_rounds"])
    before = stored.settings_as_taken()
    changes = [
        f"{key} was {before[key]} and is now {value}"
        for key, value in defining_settings(config).items()
        if value != before[key] and not _has_only_moved(stored, key, before[key], value)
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
    stored, corpus = StoredRun(folder.path), read_report(corpus_folder(config))
    return (
        summary["rounds"] == config.rounds
        and stored.recorded.extrapolate == config.extrapolate
        and stored.record["corpus"]["fingerprint"] == corpus["fingerprint"]
    )


def defining_settings(config: Config) -> dict[str, Any]:
    """The settings that make an experiment the one it is."""
    settings = to_settings(config)
    return {key: value for key, value in settings.items() if not key.startswith(_FREE_KEYS)}


def _has_only_moved(stored: StoredRun, key: str, then: Any, now: Any) -> bool:
    if key not in SOURCE_KEYS or then is None or now is None:
        return False
    if now == stored.moved_along(then):
        return True
    recorded = stored.record.get("sources", {}).get(key)
    return recorded is not None and recorded == digest_at(key, now)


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
    absolute = {
        key: str(Path(path).expanduser().resolve())
        for key, path in paths.items()
        if path and not (key == "init_from" and is_hub_name(path))
    }
    return dataclasses.replace(section, **absolute)
