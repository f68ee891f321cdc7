"""Overrides from Python, as the `key=value` that a user would have typed."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fl_jax.config.keys import flatten, key_types
from fl_jax.config.values import literal
from fl_jax.config.yaml_text import parse_yaml
from fl_jax.errors import UsageError

Overrides = Sequence[str] | Mapping[str, Any]


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise UsageError(f"{override!r} is not an override. Write key=value, as in rounds=10.")
    if not text:  # As from a shell's variable that is not set. It could drop the noise.
        raise UsageError(f"{key}= has no value. Give one, or write {key}=null to unset it.")
    # A scalar stays text until its key's type converts it: to YAML, 007 is 7 and `no` is false.
    is_yaml = text == "null" or text.startswith(("[", "{")) or text[0] == text[-1] == '"'
    return key, text if key in key_types() and not is_yaml else parse_yaml(text, f"{key}: ", key)


def as_override(key: str, value: Any) -> str:
    """A string counts as typed text."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def as_typed(overrides: Overrides) -> list[str]:
    """So a dict names the same run folder as the command line does.

    >>> as_typed({"client": {"steps": np.int64(2)}, "init_from": None, "out": "null"})
    ['client.steps=2', 'init_from=null', 'out="null"']
    """
    if isinstance(overrides, Mapping):
        values = {key: literal(_plain(key, x)) for key, x in flatten(overrides).items()}
        return [as_override(key, quoted_if_needed(key, x)) for key, x in values.items()]
    listed = list(overrides) if isinstance(overrides, Iterable) else [overrides]
    if not isinstance(overrides, str) and all(isinstance(x, str) for x in listed):
        return listed
    raise UsageError(f'Give overrides as {{"rounds": 10}} or ["rounds=10"]; got {overrides!r}.')


def quoted_if_needed(key: str, value: Any) -> Any:
    """Of a string that would be read as something else, were it typed."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(UsageError):
        # A study's key may begin with a stage.
        if parse_override(f"{key.rpartition(':')[2]}={value}")[1] == value:
            return value
    return json.dumps(value, ensure_ascii=False)


def _plain(key: str, value: Any) -> Any:
    """In the types that JSON has."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        return [_plain(key, item) for item in value]
    if hasattr(value, "dtype"):
        number = np.asarray(value)[()]
        # By its digits, or a float32 of 0.1 would be 0.10000000149.
        return float(str(number)) if isinstance(number, np.floating) else _plain(key, number.item())
    raise UsageError(
        f"{key} cannot be a {type(value).__name__}. Give a number, string, path, list, dict or "
        'None, and name code of your own as "module:name".'
    )
