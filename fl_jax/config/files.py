"""Reads an experiment from YAML files and `key=value` overrides."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fl_jax.config.keys import exclusive, flatten, key_types, suggestion
from fl_jax.config.overrides import parse_override
from fl_jax.config.settings import Config
from fl_jax.config.values import build_config
from fl_jax.config.yaml_text import read_yaml
from fl_jax.errors import UsageError
from fl_jax.paths import local_path

SHIPPED = Path(__file__).parents[1] / "experiments"
STUDIES = SHIPPED / "studies"

_LONGEST_NAME = 120


def shipped_names(folder: Path = SHIPPED) -> list[str]:
    """The experiments or, given STUDIES, the studies."""
    paths = (p for p in folder.rglob("*.yaml") if (STUDIES in p.parents) == (folder == STUDIES))
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in paths)


def load_config(experiment: str | Path, overrides: Sequence[str] = ()) -> Config:
    """The defaults, under the files that `experiment` extends, under it, under the overrides."""
    path = find(str(experiment), Path())
    settings = _read(path, ())
    settings += _layer("", [parse_override(override) for override in overrides])
    config = build_config(settings)
    origins = {key: origin for origin, key, _ in settings}
    of_recipe = {key for key, origin in origins.items() if origin.startswith(f"{SHIPPED}/")}
    _require_users_word(config, of_recipe)
    if config.privacy.noise == "skellam" and "sampling" in of_recipe:
        # A recipe's cohorts were chosen for a server that is trusted.
        config = dataclasses.replace(config, sampling="auto")
    if config.out is None:
        name = str(experiment) if str(experiment) in shipped_names() else path.stem
        config = dataclasses.replace(config, out=str(Path("runs", run_name(name, overrides))))
    return config


def _require_users_word(config: Config, of_recipe: set[str]) -> None:
    """Subwords carry names into the export, and no recipe can know that a corpus may show them."""
    is_recipes = "partition.public_share" in of_recipe
    if is_recipes and config.tokenizer.is_fitted and config.data and config.privacy.noisy:
        raise UsageError(
            f"This experiment would fit its subwords on speakers of {config.data}, without noise.\n"
            "Give public text as tokenizer.text or, if those speakers may be taken as public, add "
            f"partition.public_share={config.partition.public_share:g} yourself."
        )


def find(name: str, folder: Path, shipped: Path = SHIPPED) -> Path:
    """A shipped name wins over a file, so a user's files of the same names change nothing."""
    if name in (names := shipped_names(shipped)):
        return shipped / f"{name}.yaml"
    if (path := folder / local_path(name)).is_file():
        return path
    kind, command = ("study", "sweep") if shipped == STUDIES else ("experiment", "run")
    advice = suggestion(name, names) or f"`fl-jax {command}` lists the shipped names."
    raise UsageError(f"{name} is neither a shipped {kind} nor a YAML file. {advice}")


def _read(path: Path, extended_by: tuple[Path, ...]) -> list[tuple[str, str, Any]]:
    if path.resolve() in extended_by:
        raise UsageError(f"{path} extends itself. Remove one `extends` from the circle.")
    content = read_yaml(path)
    parents = content.pop("extends", None) or []
    settings = []
    for parent in parents if isinstance(parents, list) else [parents]:
        settings += _read(find(str(parent), path.parent), (*extended_by, path.resolve()))
    sections = {key.partition(".")[0] for key in key_types() if "." in key}
    own = {key: value for key, value in content.items() if value is not None or key not in sections}
    return settings + _layer(f"{path}: ", flatten(own).items())


def _layer(origin: str, pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, str, Any]]:
    """One file's settings, or the overrides."""
    return [(origin, key, value) for key, value in exclusive(dict(pairs)).items()]


def run_name(experiment: str, overrides: Sequence[str]) -> str:
    settings = dict(override.partition("=")[::2] for override in overrides)
    # All of a run's processes must arrive at one name.
    settings = {key: value for key, value in settings.items() if not key.startswith("hosts.")}
    pairs = (f"{key}={value}" for key, value in sorted(settings.items()))
    exact = ",".join([experiment.replace("/", "_"), *pairs])
    safe = re.sub(r"[^\w.,=+-]", "_", exact)
    if safe == exact and len(safe) <= _LONGEST_NAME:
        return safe
    return f"{safe[:_LONGEST_NAME]}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
