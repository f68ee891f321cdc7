"""An n-gram model, from an ARPA file or from one of KenLM's binary files."""

import functools
import mmap
import os
import tempfile
from pathlib import Path

from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from fl_jax.errors import UsageError, users_mistake
from fl_jax.speech.decoding.arpa import HIGHEST_ORDER, copy_arpa

UNKNOWN, START, END = range(3)
_MARKS = ("<unk>", "<s>", "</s>")

# From KenLM's lm/binary_format.hh: how a file begins, and the places of two bytes in its header.
_BINARY, _ORDER_AT, _HAS_UNITS_AT = b"mmap lm ", 88, 100
_NEVER = -99.0


class Ngrams:
    """A unit is a word, a letter or a piece, and its number is its place in `units`."""

    def __init__(self, path: Path) -> None:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as copy:
            binary = _binary_contents(path)
            with users_mistake():
                self.order, units = binary or copy_arpa(path, copy.file)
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
            if first < 0 or header[_ORDER_AT] > HIGHEST_ORDER:
                raise UsageError(
                    f"{path} is a binary KenLM file that is cut short, lacks its vocabulary or has "
                    f"an order above {HIGHEST_ORDER}. Give the ARPA file that it was built from."
                )
            return header[_ORDER_AT], content[first:].decode(errors="replace").split("\0")[:-1]
