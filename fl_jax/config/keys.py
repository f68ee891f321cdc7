"""The dotted keys of an experiment, and their types."""

import dataclasses
import difflib
import functools
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from fl_jax.config.settings import NOISE_KEYS, Config
from fl_jax.errors import UsageError

_ALTERNATIVES = (("client.steps", "client.epochs"), [f"privacy.{key}" for key in NOISE_KEYS])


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


def exclusive(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings to lay over others: setting one alternative unsets the rest.

    >>> exclusive({"client.epochs": 1})
    {'client.steps': None, 'client.epochs': 1}
    """
    given = dict(settings)
    for group in _ALTERNATIVES:
        if any(given.get(key) is not None for key in group):
            given = dict.fromkeys(group) | given
    if "cohort_size" in given:  # Whoever asks for a size gets it, whatever a recipe's cap was.
        given = {"max_cohort_share": None} | given
    return given


def check_key(origin: str, key: str) -> None:
    types = key_types()
    if key in types or typing.get_origin(types.get(key.rpartition(".")[0])) is dict:
        return
    if inside := [known for known in types if known.startswith(f"{key}.")]:
        raise UsageError(f"{origin}{key} is a section. Set one of its keys, such as {inside[0]}.")
    same_ending = [known for known in types if known.endswith(f".{key.rpartition('.')[2]}")]
    advice = suggestion(key, types)
    if same_ending and not advice:
        advice = f"Did you mean {' or '.join(same_ending)}?"
    raise UsageError(f"{origin}Unknown key {key}. {advice or 'See docs/configuration.md.'}")


def suggestion(typed: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(typed.lower(), list(known), n=1, cutoff=0.75)
    return f"Did you mean {close[0]}?" if close else ""
