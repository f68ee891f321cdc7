"""JSON as records: one on each line, a list of them, or an object that holds each under its id."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import CorpusError, LineError
from .lines import Record, read_lines

# Numbers stay as they were written, since a speaker may be one.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_REMEDY = "Write one JSON object on each line"


def is_json(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def read_records(path: Path) -> Iterator[Record]:
    is_named_lines = not path.name.lower().removesuffix(".gz").endswith(".json")
    if is_named_lines or _starts_with_a_record(path):
        return _one_on_each_line(path)
    return _in_one_document(path)


def _starts_with_a_record(path: Path) -> bool:
    """NeMo calls its JSON Lines `.json`."""
    first = next((line for _, line in read_lines(path) if line.strip()), "")
    try:
        value = _DECODER.decode(first)
    except (ValueError, RecursionError):
        return not first
    return isinstance(value, dict) and not all(isinstance(x, dict) for x in value.values())


def _one_on_each_line(path: Path) -> Iterator[Record]:
    for number, line in read_lines(path):
        if line.strip():
            if not isinstance(values := _parsed(line.rstrip(), path, number), dict):
                raise LineError(path, number, f"this is not an object. {_REMEDY}")
            if values:
                yield Record(f"line {number}", values)


def _in_one_document(path: Path) -> Iterator[Record]:
    document = _parsed("".join(line for _, line in read_lines(path)), path, 1)
    is_by_id = isinstance(document, dict)
    listed = enumerate(document if isinstance(document, list) else [document], start=1)
    for name, values in document.items() if is_by_id else listed:
        if not isinstance(values, dict):
            raise CorpusError(f"{path}, entry {name}: this is not an object. {_REMEDY}.")
        yield Record(f"entry {name}", values | {"id": name} if is_by_id else values)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"invalid JSON at column {error.colno} ({error.msg})"
        raise LineError(path, first_line + error.lineno - 1, f"{cause}. {_REMEDY}") from error
    except RecursionError as error:
        raise LineError(path, first_line, f"this is nested too deeply. {_REMEDY}") from error
