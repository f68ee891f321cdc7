"""Reads an experiment from YAML files and `key=value` overrides."""

import contextlib
import dataclasses
import difflib
import functools
import hashlib
import re
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fl_jax.config.plugins import is_import_path
from fl_jax.config.settings import NOISE_KEYS, Config
from fl_jax.errors import UsageError, users_mistake

SHIPPED = Path(__file__).parents[1] / "experiments"
STUDIES = SHIPPED / "studies"

_LONGEST_NAME = 120
_NAMED_PARTS = ("model.preset", "clipping.kind", "client.optimizer", "server.optimizer")
_ALTERNATIVES = (("client.steps", "client.epochs"), [f"privacy.{key}" for key in NOISE_KEYS])


def shipped_names(folder: Path = SHIPPED) -> list[str]:
    """The experiments or, given STUDIES, the studies."""
    paths = (p for p in folder.rglob("*.yaml") if (STUDIES in p.parents) == (folder == STUDIES))
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in paths)


@functools.cache
def key_types(section: type = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    types: dict[str, Any] = {}
    for name, kind in typing.get_type_hints(section).items():
        nested = isinstance(kind, type) and dataclasses.is_dataclass(kind)
        types |= key_types(kind, f"{prefix}{name}.") if nested else {prefix + name: kind}
    return types


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys and their values, whether the settings were nested or dotted."""
    flat: dict[str, Any] = {}
    known = key_types()
    for name, value in settings.items():
        key = f"{prefix}{name}"
        nested = isinstance(value, Mapping) and key not in known
        flat |= flatten(value, f"{key}.") if nested else {key: value}
    return flat


def load_config(experiment: str | Path, overrides: Sequence[str] = ()) -> Config:
    """The defaults, under the files that `experiment` extends, under it, under the overrides."""
    path = find(str(experiment), Path())
    settings = _read(path, ())
    settings += _layer("", [parse_override(override) for override in overrides])
    config = build_config(settings)
    if config.out is None:
        name = str(experiment) if str(experiment) in shipped_names() else path.stem
        config = dataclasses.replace(config, out=str(Path("runs", run_name(name, overrides))))
    return config


def build_config(settings: Iterable[tuple[str, str, Any]]) -> Config:
    """Applies each (origin, key, value) to the defaults, in order. The origin prefixes errors."""
    settings = list(settings)
    try:
        merged = _merged(settings, check_each=False)
        with explained(""):
            typed = _typed(merged)
    except UsageError:  # Checking after each setting is slow, but finds the one to blame.
        merged = _merged(settings, check_each=True)
        typed = _typed(merged)
    if missing := sorted(OmegaConf.missing_keys(merged)):
        raise UsageError(f"This experiment needs a value for {missing[0]}: add {missing[0]}=...")
    with explained(""):
        values = typing.cast(dict[str, Any], OmegaConf.to_container(typed, resolve=True))
    for name, kind in typing.get_type_hints(Config).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            with users_mistake(f"{name}."):
                values[name] = kind(**values[name])
    with users_mistake():
        return Config(**values)


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(dataclasses.asdict(config))


def _merged(settings: Sequence[tuple[str, str, Any]], check_each: bool) -> DictConfig:
    merged = OmegaConf.create(dataclasses.asdict(Config()))
    for origin, key, value in settings:
        _check_key(origin, key)
        with explained(f"{origin}{key}: "):
            OmegaConf.update(merged, key, _as_meant(key, value), merge=False)
            if check_each:
                _typed(merged)
    return merged


def _as_meant(key: str, value: Any) -> Any:
    """A list may be typed as a,b, and a keyword in any letter case."""
    kind = typing.get_origin(key_types().get(key))
    if not isinstance(value, str) or "${" in value:
        return value
    if kind is list:
        return [part.strip() for part in value.split(",")]
    is_keyword = kind is typing.Literal or (key in _NAMED_PARTS and not is_import_path(value))
    return value.lower() if is_keyword else value


def _typed(settings: DictConfig) -> Any:
    return OmegaConf.merge(_schema(), settings)


@functools.cache
def _schema() -> Any:
    return OmegaConf.structured(Config)


def find(name: str, folder: Path, shipped: Path = SHIPPED) -> Path:
    """A shipped name wins over a file, so a user's files of the same names change nothing."""
    if name in (names := shipped_names(shipped)):
        return shipped / f"{name}.yaml"
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    kind, command = ("study", "sweep") if shipped == STUDIES else ("experiment", "run")
    advice = suggestion(name, names) or f"`fl-jax {command}` lists the shipped names."
    raise UsageError(f"{name} is neither a shipped {kind} nor a YAML file. {advice}")


def read_yaml(path: Path) -> dict[Any, Any]:
    # As bytes, so that YAML itself reads the byte-order mark.
    with explained(f"{path}: "), path.open("rb") as file:
        content = OmegaConf.to_container(OmegaConf.load(file))
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold `key: value` lines, not a list.")
    if not content:
        raise UsageError(f"{path} is empty. Give it settings, such as `extends: lamb_perlayer`.")
    return content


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


def exclusive(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings to lay over others: setting one alternative unsets the rest.

    >>> exclusive({"client.epochs": 1})
    {'client.steps': None, 'client.epochs': 1}
    """
    given = dict(settings)
    for group in _ALTERNATIVES:
        if any(given.get(key) is not None for key in group):
            given = dict.fromkeys(group) | given
    return given


def _layer(origin: str, pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, str, Any]]:
    """One file's settings, or the overrides."""
    return [(origin, key, value) for key, value in exclusive(dict(pairs)).items()]


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise UsageError(f"{override!r} is not an override. Write key=value, as in rounds=10.")
    # A scalar stays text until its key's type converts it: to YAML, 007 is 7 and `no` is false.
    if key in key_types() and text not in ("", "null") and not text.startswith(("[", "{")):
        return key, text
    with explained(f"{key}: "):
        return key, OmegaConf.to_container(OmegaConf.from_dotlist([f"v={text}"]))["v"]  # type: ignore[index, call-overload]


def _check_key(origin: str, key: str) -> None:
    types = key_types()
    if key in types or typing.get_origin(types.get(key.rpartition(".")[0])) is dict:
        return
    if inside := [known for known in types if known.startswith(f"{key}.")]:
        raise UsageError(f"{origin}{key} is a section. Set one of its keys, such as {inside[0]}.")
    same_ending = [known for known in types if known.endswith(f".{key.rpartition('.')[2]}")]
    advice = suggestion(key, types) or (same_ending and f"Did you mean {' or '.join(same_ending)}?")
    raise UsageError(f"{origin}Unknown key {key}. {advice or 'See docs/configuration.md.'}")


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(typed.lower(), list(known), n=1, cutoff=0.75)
    return f"Did you mean {close[0]}?" if close else ""


def run_name(experiment: str, overrides: Sequence[str]) -> str:
    settings = dict(override.partition("=")[::2] for override in overrides)
    # All of a run's processes must arrive at one name.
    settings = {key: value for key, value in settings.items() if not key.startswith("hosts.")}
    exact = ",".join(
        [
            experiment.replace("/", "_"),
            *(f"{key}={value}" for key, value in sorted(settings.items())),
        ]
    )
    safe = re.sub(r"[^\w.,=+-]", "_", exact)
    if safe == exact and len(safe) <= _LONGEST_NAME:
        return safe
    return f"{safe[:_LONGEST_NAME]}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


@contextlib.contextmanager
def explained(prefix: str) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(prefix + str(error).splitlines()[0]) from error
    except (yaml.YAMLError, OSError) as error:
        advice = ". Put a pattern that begins with * in quotes." if "alias" in str(error) else ""
        raise UsageError(prefix + " ".join(str(error).split()) + advice) from error
