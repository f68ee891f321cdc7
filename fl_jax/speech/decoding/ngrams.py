"""An n-gram model, from an ARPA file or from one of KenLM's binary files."""

import functools
import mmap
import os
import re
import tempfile
from pathlib import Path
from typing import IO

from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from fl_jax.data_prep.readers.formats.lines import read_lines
from fl_jax.errors import UsageError, users_mistake

UNKNOWN, START, END = range(3)
_MARKS = ("<unk>", "<s>", "</s>")

# From KenLM's lm/binary_format.hh: how a file begins, and the places of two bytes in its header.
_BINARY, _ORDER_AT, _HAS_UNITS_AT = b"mmap lm ", 88, 100
_NEVER = -99.0
# What the KenLM in flashlight was compiled for.
_HIGHEST_ORDER = 6

_COUNT = re.compile(r"ngram\s+(\d+)")
_SECTION = re.compile(r"\\(\d+)-grams:")
_GAP = re.compile("[ \t]+")
_REMEDY = "Give an ARPA file, such as KenLM's lmplz writes"


class Ngrams:
    """A unit is a word, a letter or a piece, and its number is its place in `units`."""

    def __init__(self, path: Path) -> None:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as copy:
            binary = _binary_contents(path)
            with users_mistake():
                self.order, units = binary or _copy_arpa(path, copy.file)
            copy.flush()
            self.units = list(dict.fromkeys([*_MARKS, *units]))
            try:
                self._model = KenLM(str(path) if binary else copy.name, Dictionary(self.units))
            except (RuntimeError, ValueError) as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise UsageError(f"Cannot use the language model {path}: {cause:.200}") from error
        self.chance = functools.lru_cache(maxsize=2**16)(self._chance)

    def _chance(self, ngram: tuple[int, ...]) -> float:
        """The log₁₀ probability of the last unit after the others.

        Each time from nothing, since flashlight's states hold on to all that follow them.
        """
        state = self._model.start(True)
        for unit in ngram:
            state, chance = self._model.score(state, unit)
        return max(chance, _NEVER)


def _binary_contents(path: Path) -> tuple[int, list[str]] | None:
    """Its order and its units, which end the file. flashlight tells neither."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return None  # The reader of text says what is wrong, and can read a pipe.
    with path.open("rb") as file:
        header = file.read(_HAS_UNITS_AT + 1)
        if not header.startswith(_BINARY):
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            first = content.rfind(b"<unk>\0") if any(header[_HAS_UNITS_AT:]) else -1
            if first < 0 or header[_ORDER_AT] > _HIGHEST_ORDER:
                raise UsageError(
                    f"{path} is a binary KenLM file that is cut short, lacks its vocabulary or has "
                    f"an order above {_HIGHEST_ORDER}. Give the ARPA file that it was built from."
                )
            return header[_ORDER_AT], content[first:].decode(errors="replace").split("\0")[:-1]


def _copy_arpa(path: Path, copy: IO[str]) -> tuple[int, list[str]]:
    """Returns its order and its units. KenLM reads only a file with tabs, and with no title."""
    lines = ((number, line.strip(" \t\n")) for number, line in read_lines(path))
    if not any(line == "\\data\\" for _, line in lines):
        raise UsageError(f"{path} has no line \\data\\. {_REMEDY}.")
    copy.write("\\data\\\n")
    units, order, highest = [], 0, 0
    for number, line in lines:
        if line.startswith("\\"):
            order = int(section[1]) if (section := _SECTION.fullmatch(line)) else 0
            if order <= _HIGHEST_ORDER:
                copy.write(f"\n{line}\n")
                highest = max(highest, order)
        elif line and not order:
            if not (count := _COUNT.match(line)) or int(count[1]) <= _HIGHEST_ORDER:
                copy.write(f"{line}\n")
        elif line and order <= _HIGHEST_ORDER:
            chance, *rest = _GAP.split(line)
            if len(rest) - order not in (0, 1) or not _is_log_probability(chance):
                raise UsageError(f"{path}, line {number}: this is no {order}-gram. {_REMEDY}.")
            back_off = rest[order:] if order < _HIGHEST_ORDER else []
            copy.write("\t".join([chance, " ".join(rest[:order]), *back_off]) + "\n")
            if order == 1:
                units.append(rest[0])
    return highest, units


def _is_log_probability(text: str) -> bool:
    try:
        return float(text) <= 0
    except ValueError:
        return False
