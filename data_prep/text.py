"""Transcripts reduced to the characters that the recogniser can write."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from anyascii import anyascii

from .alphabets import ALPHABETS, is_letter
from .errors import CorpusError

__all__ = ["ALPHABETS", "altered_characters", "normalise", "spell"]

_APOSTROPHES = "'’‘ʼ´`′"
_HYPHENS = "-\N{HYPHEN}\N{NON-BREAKING HYPHEN}"
_SLASHES = "/\\\N{FRACTION SLASH}\N{DIVISION SLASH}\N{FULLWIDTH SOLIDUS}"
# A mark with no letter on one side is a quotation mark or a dash, as in `'tis -- so`.
_WORD = re.compile(r"[^ '-]+(?:['-][^ '-]+)*")


def normalise(text: str, language: str) -> str:
    """Lower-case words of the language's letters, with single spaces between them.

    >>> normalise("It’s a well-known Café—isn't it?", "en")
    "it's a well-known cafe isn't it"
    """
    if language not in ALPHABETS:
        raise CorpusError(f"Unknown language {language!r}. Choose from: {', '.join(ALPHABETS)}.")
    return spell(text, ALPHABETS[language])


def spell(text: str, alphabet: str) -> str:
    """`normalise` for any alphabet."""
    spelled = "".join(_spell_character(character, alphabet) for character in _fold(text))
    return " ".join(_WORD.findall(spelled))


def altered_characters(
    texts: Iterable[str], alphabet: str
) -> tuple[dict[str, int], dict[str, int]]:
    """Counts the characters that `spell` drops, and the letters that it writes as others."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(_fold(text))
    dropped, transliterated = {}, {}
    for character, count in counts.most_common():
        spelling = _spell_character(character, alphabet)
        if not spelling:
            dropped[character] = count
        elif spelling not in (character, " ", "'", "-"):
            transliterated[character] = count
    return dropped, transliterated


def _fold(text: str) -> str:
    # Composed, so that "e" with a combining accent is the alphabet's "é".
    return unicodedata.normalize("NFC", text.lower())


@functools.cache
def _spell_character(character: str, alphabet: str) -> str:
    if character in alphabet:
        return character
    if character in _APOSTROPHES:
        return "'"
    if character in _HYPHENS:
        return "-"
    if character.isspace() or character in _SLASHES or unicodedata.category(character) == "Pd":
        return " "
    # Only letters and their marks: anyascii would also turn "€" and emoji into words.
    if is_letter(character):
        return "".join(letter for letter in anyascii(character).lower() if letter in alphabet)
    return ""
