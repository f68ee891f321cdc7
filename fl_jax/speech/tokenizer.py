"""Text to CTC targets and back. Token 0 is always the blank."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Characters:
    """The word boundary, the hyphen, the apostrophe and a language's letters.

    >>> Characters("ab").encode("a b")
    array([1, 4, 1, 5, 1], dtype=int32)
    """

    letters: str

    @property
    def size(self) -> int:
        return 1 + len(self._symbols)

    def encode(self, text: str) -> np.ndarray:
        """Targets begin and end with a word boundary."""
        symbols = self._symbols
        if unknown := set(text) - set(symbols):
            raise ValueError(f"the alphabet has no {', '.join(map(repr, sorted(unknown)))}")
        return np.array([1 + symbols.index(c) for c in f" {text} ".replace("  ", " ")], np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join("".join(self._symbols[token - 1] for token in tokens if token).split())

    @property
    def _symbols(self) -> str:
        return " -'" + self.letters


Tokenizer = Characters
