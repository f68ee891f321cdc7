"""From dotted keys and their values to a checked `Config`, and back."""

import contextlib
import dataclasses
import decimal
import functools
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf

from fl_jax.config.keys import check_key, flatten, key_types
from fl_jax.config.plugins import is_import_path
from fl_jax.config.settings import Config
from fl_jax.config.yaml_text import explained, parse_yaml
from fl_jax.errors import UsageError, users_mistake

_NAMED_PARTS = (
    *("model.preset", "clipping.kind"),
    *("client.optimizer", "client.correction", "server.optimizer"),
)
_MOST_DIGITS = 100


def build_config(settings: Iterable[tuple[str, str, Any]]) -> Config:
    """Applies each (origin, key, value) to the defaults, in order. The origin prefixes errors."""
    defaults, prefixes = dataclasses.asdict(Config()), {}
    merged, usual = OmegaConf.create(defaults), flatten(defaults)
    for origin, key, value in settings:
        check_key(origin, key)
        # OmegaConf is slow, and a run's config.yaml repeats a hundred defaults.
        if key in key_types() and key not in prefixes and repr(value) == repr(usual[key]):
            continue
        setting = key if key in key_types() else key.rpartition(".")[0]  # Or an entry of a dict.
        prefix = prefixes[setting] = f"{origin}{key}: "
        with explained(prefix):
            OmegaConf.update(merged, key, value, merge=False)
    given = flatten(typing.cast(dict[str, Any], OmegaConf.to_container(merged)))
    if missing := sorted(key for key, value in given.items() if value == MISSING):
        raise UsageError(f"This experiment needs a value for {missing[0]}: add {missing[0]}=...")
    values = {}
    for key, prefix in prefixes.items():
        with explained(prefix):
            values[key] = _as_meant(key, _interpolated(merged, key))
    try:
        sections = _typed(values, "")
    except UsageError:  # Checking each setting alone is slow, but finds the one to blame.
        for key, prefix in prefixes.items():
            _typed({key: values[key]}, prefix)
        raise
    for name, kind in typing.get_type_hints(Config).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            with users_mistake(f"{name}."):
                sections[name] = kind(**sections[name])
    with users_mistake():
        return Config(**sections)


def to_settings(config: Config) -> dict[str, Any]:
    """Every dotted key and its value."""
    return flatten(dataclasses.asdict(config))


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(literal(dataclasses.asdict(config)))


@functools.lru_cache(maxsize=64)  # A command opens a stored run several times.
def from_yaml(text: str, origin: str) -> Config:
    """Undoes `to_yaml`."""
    settings = flatten(parse_yaml(text, origin))
    return build_config((origin, key, value) for key, value in settings.items())


def _interpolated(settings: DictConfig, key: str) -> Any:
    """The key's value, with each ${other.key} replaced."""
    value = OmegaConf.select(settings, key, throw_on_missing=True)
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def _as_meant(key: str, value: Any) -> Any:
    """A count may be typed as 1e3, a list as a,b, and a keyword in any letter case."""
    kind = key_types()[key]
    if kind in (int, int | None) and isinstance(value, str | float):
        with contextlib.suppress(decimal.DecimalException):
            number = decimal.Decimal(str(value))
            if number.is_finite() and number.adjusted() < _MOST_DIGITS and number == int(number):
                return int(number)
    if typing.get_origin(kind) is list and isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if key == "trackers" and isinstance(value, list):
        return [str(name).lower() for name in value]
    if not isinstance(value, str):
        return value
    is_named_part = key in _NAMED_PARTS and not is_import_path(value)
    return value.lower() if is_named_part or typing.get_origin(kind) is typing.Literal else value


def _typed(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Every section as a dict, with these values converted to their keys' types."""
    with explained(prefix):
        nested = OmegaConf.create()
        for key, value in values.items():
            OmegaConf.update(nested, key, literal(value), merge=False)
        try:
            typed = OmegaConf.merge(_schema(), nested)
        except (TypeError, OverflowError) as error:
            raise UsageError(f"{prefix}{str(error).splitlines()[0]}") from error
        return typing.cast(dict[str, Any], OmegaConf.to_container(typed, resolve=True))


@functools.cache
def _schema() -> Any:
    return OmegaConf.structured(Config)


def literal(value: Any) -> Any:
    """Escapes each ${ that is part of a value, such as a folder's name, for OmegaConf."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
