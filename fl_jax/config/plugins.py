"""A user's own model, clipping rule or optimizer, named in a config as `module:name`."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fl_jax.errors import UsageError


def is_import_path(name: str) -> bool:
    return ":" in name or "." in name


def load(key: str, path: str, options: Mapping[str, Any], arguments: int) -> Callable[..., Any]:
    """The callable at `path` with its options bound, which leaves `arguments` positional ones."""
    # The `fl-jax` script, unlike `python`, does not look in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(path)
        inspect.signature(found).bind(*[None] * arguments, **options)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot use {key}={path}: {error}. See docs/python.md.") from error
    return functools.partial(found, **options)
