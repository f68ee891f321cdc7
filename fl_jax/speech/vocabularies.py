"""The tokenizers that come with pretrained models."""

from collections.abc import Mapping, Sequence

import numpy as np
import tokenizers


class CtcVocabulary:
    """A token for each character, in whichever case the checkpoint spells.

    >>> vocabulary = CtcVocabulary({"|": 0, "A": 1, "B": 2, "[PAD]": 3}, size=4, blank=3)
    >>> vocabulary.encode("a-b c"), vocabulary.decode([1, 0, 2])
    (array([1, 0, 2], dtype=int32), 'a b')

    Args:
      boundary: The token that stands for a space.
    """

    spells = True

    def __init__(self, ids: Mapping[str, int], size: int, blank: int, boundary: str = "|") -> None:
        self.size, self.blank = size, blank
        # Longer tokens are marks such as <unk>, which no transcript holds.
        self._characters = {
            number: " " if token == boundary else token.lower()
            for token, number in sorted(ids.items())
            if number != blank and number < size and (len(token) == 1 or token == boundary)
        }
        self._ids = {character: number for number, character in self._characters.items()}
        self.letters = "".join(sorted(set(self._ids) - set(" -'")))

    def unwritable(self, text: str) -> str:
        return "".join(character for character in text if character not in self._ids)

    def encode(self, text: str) -> np.ndarray:
        """A hyphen that it lacks becomes a space. Any other such character is left out."""
        if "-" not in self._ids:
            text = text.replace("-", " ")
        words = "".join(c for c in text if c in self._ids or c == " ").split()
        return np.array([self._ids[c] for c in " ".join(words) if c in self._ids], np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join("".join(self._characters.get(token, "") for token in tokens).split())


class WhisperPieces:
    """Byte-level pieces, which can write anything.

    Args:
      end: The token that ends a text. Those after it are the prompt's, and timestamps.
    """

    spells = False

    def __init__(self, pieces: tokenizers.Tokenizer, end: int) -> None:
        self._pieces, self._end = pieces, end

    def unwritable(self, text: str) -> str:
        return ""

    def encode(self, text: str) -> np.ndarray:
        """Whisper begins every word with a space, the first too."""
        words = self._pieces.encode(f" {text}", add_special_tokens=False).ids if text else []
        return np.array([*words, self._end], np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        text = self._pieces.decode([token for token in tokens if token < self._end])
        return " ".join(text.split())
