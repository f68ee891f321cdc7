"""Reads and writes a run's JSON, so that neither a kill nor damage passes unnoticed."""

import dataclasses
import json
import logging
import math
import os
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from fl_jax.data_prep.locks import require_still_held
from fl_jax.errors import UsageError, writing

FORMAT_VERSION = 5

T = TypeVar("T")

log = logging.getLogger(__name__)


class DamagedFile(UsageError):
    """A file of a run that is missing, cut short, or not what the run wrote."""

    def __init__(self, path: Path, remedy: str = "Restore it from a copy.") -> None:
        super().__init__(f"{path} is {'damaged' if path.exists() else 'missing'}. {remedy}")


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """What `write_json` wrote, which must have these keys."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile(path) from error
    if is_newer:
        raise UsageError(
            f"{path.parent} has format {content['format_version']}, and this fl-jax reads up to "
            f"{FORMAT_VERSION}. Upgrade fl-jax."
        )
    if not content.keys() >= set(keys):
        raise DamagedFile(path)
    return content


def write_whole(path: Path, content: str | bytes) -> None:
    """A kill or a full disk leaves the old file or the new one, never a part."""
    scratch = path.with_name(f".{path.name}.incomplete")
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")  # A name may hold a lone surrogate.
    require_still_held()  # Its successor has a scratch file of the same name.
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    require_still_held()
    with writing(path):
        scratch.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Writes `content` with the format's version, and returns what it wrote."""
    content = {"format_version": FORMAT_VERSION, **content}
    write_whole(path, to_json(content, indent=2) + "\n")
    return content


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and infinity become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    text = json.dumps(finite(content), indent=indent, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # That is JSON for a lone surrogate.


def from_json(kind: type[T], content: dict[str, Any], *, ignore_others: bool = False) -> T:
    """Undoes `dataclasses.asdict` and JSON, by the types of that dataclass's fields."""
    types = kind.__annotations__
    names = (name for name in content if name in types or not ignore_others)
    return kind(**{name: _as_type(types[name], content[name]) for name in names})


def _as_type(kind: Any, value: Any) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:  # Always `X | None`.
        return None if value is None else _as_type(inner[0], value)
    if origin in (tuple, list):
        are_records = dataclasses.is_dataclass(inner[0])
        return origin([from_json(inner[0], x) for x in value] if are_records else value)
    is_unread = dataclasses.is_dataclass(kind) and not dataclasses.is_dataclass(value)
    return from_json(kind, value) if is_unread else value


def append_line(path: Path, line: dict[str, Any], *, durable: bool) -> None:
    require_still_held()
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(to_json(line) + "\n")
        if durable:
            file.flush()
            os.fsync(file.fileno())


def read_lines(path: Path, *keys: str) -> list[dict[str, Any]]:
    """The whole lines of a JSON Lines file, which have these keys.

    A kill may have cut the last one short. Any other that cannot be read draws a warning.
    """
    lines, whole = path.read_bytes().split(b"\n")[:-1] if path.exists() else [], []
    for line in filter(bytes.strip, lines):
        try:
            content = json.loads(line)
        except ValueError:
            content = None
        if isinstance(content, dict) and content.keys() >= set(keys):
            whole.append(content)
        else:
            log.warning("%s has a damaged line, which is left out.", path)
    return whole
