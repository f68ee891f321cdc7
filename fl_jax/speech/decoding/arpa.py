"""ARPA files as tools write them. KenLM reads only those with tabs, and with no title."""

import re
from pathlib import Path
from typing import IO

from fl_jax.data_prep.readers.formats.lines import read_lines
from fl_jax.errors import UsageError

# What the KenLM in flashlight was compiled for.
HIGHEST_ORDER = 6

_COUNT = re.compile(r"ngram\s+(\d+)")
_SECTION = re.compile(r"\\(\d+)-grams:")
_GAP = re.compile("[ \t]+")
_REMEDY = "Give an ARPA file, such as KenLM's lmplz writes"


def copy_arpa(path: Path, copy: IO[str]) -> tuple[int, list[str]]:
    """Writes it in KenLM's form, up to `HIGHEST_ORDER`. Returns its order and its units."""
    lines = ((number, line.strip(" \t\n")) for number, line in read_lines(path))
    if not any(line == "\\data\\" for _, line in lines):
        raise UsageError(f"{path} has no line \\data\\. {_REMEDY}.")
    copy.write("\\data\\\n")
    units, order, highest = [], 0, 0
    for number, line in lines:
        if line.startswith("\\"):
            order = int(section[1]) if (section := _SECTION.fullmatch(line)) else 0
            if order <= HIGHEST_ORDER:
                copy.write(f"\n{line}\n")
                highest = max(highest, order)
        elif line and not order:
            if not (count := _COUNT.match(line)) or int(count[1]) <= HIGHEST_ORDER:
                copy.write(f"{line}\n")
        elif line and order <= HIGHEST_ORDER:
            chance, *rest = _GAP.split(line)
            if len(rest) - order not in (0, 1) or not _is_log_probability(chance):
                raise UsageError(f"{path}, line {number}: this is no {order}-gram. {_REMEDY}.")
            back_off = rest[order:] if order < HIGHEST_ORDER else []
            copy.write("\t".join([chance, " ".join(rest[:order]), *back_off]) + "\n")
            if order == 1:
                units.append(rest[0])
    return highest, units


def _is_log_probability(text: str) -> bool:
    try:
        return float(text) <= 0
    except ValueError:
        return False
