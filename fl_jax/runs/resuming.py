"""Whether a command is the experiment that a folder holds, and its settings if it goes on."""

import dataclasses
from pathlib import Path
from typing import Any

from fl_jax.config.files import load_config
from fl_jax.config.overrides import Overrides, as_typed
from fl_jax.config.settings import Config, Hosts, Partition, Privacy, Splits
from fl_jax.config.values import to_settings
from fl_jax.data.corpus import read_report
from fl_jax.data_prep.split_names import NAMES_OF
from fl_jax.errors import UsageError
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.runs.corpora import corpus_folder
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.sources.stored_model import MODEL_KEYS, SOURCE_KEYS, digest_at
from fl_jax.runs.stored_run import StoredRun
from fl_jax.speech.scores.normalizers import normalizer_for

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
    "trackers",
    "model.remat",
    "model.attention",
    "privacy.max_delta",
)
_OTHER_NAMES = {role: NAMES_OF[role] for role in ("dev", "test")}


def load_experiment(experiment: str | Path, overrides: Overrides = ()) -> Config:
    """`load_config`. A run's own config.yaml stands for the folder that it now lies in."""
    overrides = as_typed(overrides)
    config, path = load_config(experiment, overrides), Path(experiment).expanduser()
    folder = RunFolder(path.parent)
    if path != folder.config or not (folder.record.exists() or folder.ledger.exists()):
        return config
    stored = StoredRun(folder.path)
    is_overridden = any(override.partition("=")[0].strip() == "out" for override in overrides)
    if not is_overridden and stored.has_its_own_out(config):
        config = dataclasses.replace(config, out=str(folder.path))
    return stored.with_paths_followed(config)


def continued(folder: RunFolder, config: Config) -> Config:
    """`config` with its open settings fixed, as they were at the start if the run has begun."""
    if not folder.has_begun():
        return _resolved(with_usual_choices(config), config.rounds)
    stored = StoredRun(folder.path)
    stored.require_consistent()
    config = _resolved(_with_choices(config, stored.recorded), stored.record["planned_rounds"])
    config = config.for_population(len(stored.lineage.speakers))
    before = stored.settings_as_taken()
    changes = [
        f"{key} was {before[key]} and is now {value}"
        for key, value in defining_settings(config).items()
        if value != before[key]
        and not (key == "privacy.delta" and value is None)
        and not _has_only_moved(stored, key, before[key], value)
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
        and stored.normalizer == normalizer_for(corpus).name
    )


def defining_settings(config: Config) -> dict[str, Any]:
    """The settings that make an experiment the one it is."""
    settings = to_settings(config)
    return {key: value for key, value in settings.items() if not key.startswith(_FREE_KEYS)}


def unusual_settings(config: Config) -> dict[str, Any]:
    """The defining ones that are not at their default, as one that a later release adds will be."""
    defaults = defining_settings(Config())
    return {k: v for k, v in defining_settings(config).items() if v != defaults.get(k)}


def _has_only_moved(stored: StoredRun, key: str, then: Any, now: Any) -> bool:
    if key not in SOURCE_KEYS or then is None or now is None:
        return False
    if now == stored.moved_along(then):
        return True
    recorded = stored.record["sources"].get(key)
    return recorded is not None and recorded == digest_at(key, now)


def with_usual_choices(config: Config) -> Config:
    """A new run divides a corpus as its starting model did, so that they agree on who is public."""
    usual = Config(partition=Partition(shares="by_name"), privacy=Privacy(secret_seed=True))
    has_corpus = config.data is None or Path(config.data).expanduser().exists()
    if config.data and has_corpus:
        usual = dataclasses.replace(usual, splits=_as_the_corpus_names_them(config))
    if has_corpus and config.init_from and RunFolder(config.init_from).record.exists():
        start = StoredRun(config.init_from)
        fingerprint = read_report(corpus_folder(config))["fingerprint"]
        if start.record["corpus"]["fingerprint"] == fingerprint:
            usual = dataclasses.replace(usual, partition=start.recorded.partition)
    return _with_choices(config, usual)


def _as_the_corpus_names_them(config: Config) -> Splits:
    """Its own dev or test split under another name, rather than speakers taken from the clients."""
    splits, names = config.splits, list(read_report(str(config.data))["splits"])
    for role, others in _OTHER_NAMES.items():
        taken = (*splits.train, splits.dev, splits.test)
        found = [name for name in names if name.lower() in others and name not in taken]
        if getattr(splits, role) == role and role not in names and len(found) == 1:
            splits = dataclasses.replace(splits, **{role: found[0]})
    return splits


def _with_choices(config: Config, chosen: Config) -> Config:
    """What `config` leaves open of δ, secrecy, shares, splits and sampling is as in `chosen`."""
    left_open = {"privacy.delta": None, "privacy.secret_seed": None, "partition.shares": "auto"}
    if config.privacy.noise == "skellam":
        left_open["sampling"] = "auto"
    for role, others in _OTHER_NAMES.items():
        if str(getattr(chosen.splits, role)).lower() in others:
            left_open[f"splits.{role}"] = role
    keys = [key for key, value in left_open.items() if config.setting(key) == value]
    return config.with_settings({key: chosen.setting(key) for key in keys})


def _resolved(config: Config, planned_rounds: int) -> Config:
    """A config that means the same from any working directory, and however long it then runs."""
    fixed: dict[str, Any] = {"hosts": Hosts(), "sampling": config.cohort_sampling}
    if config.server.decay == "cosine" and config.server.decay_period is None:
        fixed["server.decay_period"] = max(planned_rounds - config.server.decay_start, 1)
    for key, path in config.paths.items():
        if not (key in MODEL_KEYS and is_hub_name(path)):
            fixed[key] = str(Path(path).expanduser().resolve())
    return config.with_settings(fixed)
