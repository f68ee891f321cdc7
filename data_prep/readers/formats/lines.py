"""Text files as numbered lines, so that a mistake can be pointed at."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import CorpusError, LineError

# The range is what `surrogateescape` makes of bad bytes.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    """A row of a table, or an object of JSON."""

    place: str  # in its file, such as "line 3"
    values: dict[str, Any]
    fault: str | None = None  # why the values cannot be trusted
    has_decimal_commas: bool = False


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line of a UTF-8 file, with its number and its line feed."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if _NOT_TEXT.search(line):
                    raise LineError(path, number, "this is not UTF-8 text. Save the file as UTF-8")
                yield number, line.removeprefix("\ufeff")  # `cat` leaves one mark per file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise CorpusError(f"Cannot read {path}: {cause}. Check the source.") from error


def read_mapping(path: Path) -> dict[str, tuple[int, str]]:
    """A file of `KEY the rest` lines, as each key's line number and rest."""
    mapping: dict[str, tuple[int, str]] = {}
    for number, line in read_lines(path):
        if not line.strip():
            continue
        key, *rest = line.strip().split(maxsplit=1)
        value = "".join(rest)
        first, known = mapping.setdefault(key, (number, value))
        if known != value:
            raise LineError(path, number, f"{key} is also on line {first}. Keep one of them")
    return mapping
