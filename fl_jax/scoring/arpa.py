"""ARPA files as tools write them. KenLM reads only those with tabs, and with no title."""

import re
from pathlib import Path
from typing import IO

from fl_jax.data_prep.readers.formats.lines import read_lines
from fl_jax.errors import UsageError

_SECTION = re.compile(r"\\(\d+)-grams:")
_GAP = re.compile("[ \t]+")
_REMEDY = "Give an ARPA file, such as KenLM's lmplz writes"


def copy_arpa(path: Path, copy: IO[str]) -> list[tuple[float, str]]:
    """Writes it in KenLM's form. Returns each word with its log₁₀ probability."""
    lines = ((number, line.strip(" \t\n")) for number, line in read_lines(path))
    if not any(line == "\\data\\" for _, line in lines):
        raise UsageError(f"{path} has no line \\data\\. {_REMEDY}.")
    copy.write("\\data\\\n")
    unigrams, order = [], 0
    for number, line in lines:
        if line.startswith("\\"):
            order = int(section[1]) if (section := _SECTION.fullmatch(line)) else 0
            copy.write(f"\n{line}\n")
        elif line and not order:
            copy.write(f"{line}\n")
        elif line:
            chance, *rest = _GAP.split(line)
            if len(rest) - order not in (0, 1) or not _is_log_probability(chance):
                raise UsageError(f"{path}, line {number}: this is no {order}-gram. {_REMEDY}.")
            copy.write("\t".join([chance, " ".join(rest[:order]), *rest[order:]]) + "\n")
            if order == 1:
                unigrams.append((float(chance), rest[0]))
    return unigrams


def _is_log_probability(text: str) -> bool:
    try:
        return float(text) <= 0
    except ValueError:
        return False
