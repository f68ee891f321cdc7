"""A seal is a hidden file beside a result, which shows what that result was computed from.

A result is used again only under a seal that fits both it and the present inputs. Anything else,
such as damage, an edit or a missing seal, costs only the time to compute it.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fl_jax.errors import UsageError
from fl_jax.runs.files import read_json, write_json
from fl_jax.runs.software import own_code, software

Result = TypeVar("Result")


def inputs_digest(*inputs: object) -> str:
    """Of these values, which JSON must be able to hold, and of the code that computes from them."""
    return _digest([inputs, own_code(), software()["packages"]])


def file_digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(path: Path, inputs: str | None, result: object) -> None:
    """Says that `result`, which is stored at `path`, comes from `inputs`, if those are known."""
    if inputs:
        write_json(_seal_of(path), {"inputs": inputs, "result": _digest(result)})


def sealed(path: Path, inputs: str | None, read: Callable[[Path], Result]) -> Result | None:
    """What `read` finds at `path`, if that is the result which was sealed for these inputs."""
    with contextlib.suppress(OSError, UsageError):
        found = read_json(_seal_of(path), "inputs", "result")
        if inputs and found["inputs"] == inputs:
            result = read(path)
            return result if _digest(result) == found["result"] else None
    return None


def _seal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.seal")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
