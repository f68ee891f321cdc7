"""Delimited text as people and spreadsheets save it. Every cell stays text: `007`, `null`."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ...errors import CorpusError, LineError
from .lines import Record, read_lines

_DELIMITERS = "\t,;|"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_AUDIO_NAME = re.compile(r"\.(wav|flac|mp3|ogg|opus|m4a|webm|sph)\b", re.IGNORECASE)

# For each column that is needed, the names that it may have.
Required = Mapping[str, Sequence[str]]
_Lines = Iterator[tuple[int, str]]


def read_table(path: Path, required: Required) -> Iterator[Record]:
    """Yields the rows under the first line that names the `required` columns, but empty ones."""
    lines = read_lines(path)
    delimiter, columns = _find_header(path, lines, required)
    needed = 1 + max(map(columns.index, _best_names(required, columns)))
    rows: Iterable[tuple[int, list[str]]]
    if delimiter == "\t":
        # Not the csv module: Common Voice leaves quotes open, and they would swallow rows.
        rows, allows_padding = ((number, _split(line, "\t")) for number, line in lines), True
    else:
        # Unless every row has one, an empty surplus cell may come from a comma in a transcript.
        rows = list(_csv_rows(path, lines, delimiter))
        allows_padding = all(len(cells) > len(columns) for _, cells in rows if any(cells))
    for number, cells in rows:
        if not any(cells) or list(map(column_name, cells)) == columns:
            continue
        fault, surplus = None, cells[len(columns) :]
        is_cut = len(cells) < len(columns) and cells[-1].startswith('"')  # by a line break
        if len(cells) < needed or is_cut or any(surplus) or (surplus and not allows_padding):
            fault = f"the header has {len(columns)} cells and this row has {len(cells)}"
        filled = cells + [""] * (len(columns) - len(cells))
        values = dict(zip(columns, filled, strict=False))
        yield Record(f"line {number}", values, fault, has_decimal_commas=delimiter == ";")


def _find_header(path: Path, lines: _Lines, required: Required) -> tuple[str, list[str]]:
    """Consumes the lines up to the header, and returns its delimiter and its names."""
    nearest: tuple[int, list[str]] | None = None
    for number, line in lines:
        for delimiter in _DELIMITERS:
            columns = [column_name(cell) for cell in _split(line, delimiter)]
            missing = [role for role, names in required.items() if set(names).isdisjoint(columns)]
            if not missing:
                wanted = ["speaker", *_best_names(required, columns)]
                if twice := [name for name in wanted if columns.count(name) > 1]:
                    raise LineError(path, number, f"two columns are named {twice[0]}. Rename one")
                return delimiter, columns
            if line.strip() and (nearest is None or len(missing) < len(nearest[1])):
                nearest = number, missing
    remedy = f"The header must name the columns {', '.join(required)}"
    if nearest is None:
        raise CorpusError(f"{path} is empty. {remedy}.")
    raise LineError(path, nearest[0], f"no column is named {' or '.join(nearest[1])}. {remedy}")


def _best_names(required: Required, columns: Sequence[str]) -> list[str]:
    return [next(name for name in names if name in columns) for names in required.values()]


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _split(line: str, delimiter: str) -> list[str]:
    cells = (cell.strip() for cell in line.split(delimiter))
    return [
        quoted[1].replace('""', '"').strip() if (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in cells
    ]


def _csv_rows(path: Path, lines: _Lines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    numbers: list[int] = []  # of the current row's lines: a quoted cell may span several

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line.rstrip() + "\n"

    fault = 'a quotation mark is unmatched. Quote the whole cell, and write "" for a mark in it'
    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            # Two stray marks make one valid cell of all the rows between them.
            if any("\n" in cell and _AUDIO_NAME.search(cell) for cell in cells):
                raise LineError(path, numbers[0], fault)
            yield numbers[0], [cell.strip() for cell in cells]
            numbers.clear()
    except csv.Error as error:
        raise LineError(path, numbers[0], fault) from error
