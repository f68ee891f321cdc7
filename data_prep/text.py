"""Transcripts reduced to the characters that the recogniser can write."""

import functools
import re
import string
import unicodedata

from anyascii import anyascii

from .errors import CorpusError

# Letters only: every language also has the space, the hyphen and the apostrophe.
ALPHABETS: dict[str, str] = {
    "en": string.ascii_lowercase,
    "fr": string.ascii_lowercase + "àâæçèéêëîïôùûüÿœ",
    "de": string.ascii_lowercase + "ßäöü",
}

_APOSTROPHES = "'’‘ʼ´`′"
_HYPHENS = "-\N{HYPHEN}\N{NON-BREAKING HYPHEN}"
_SLASHES = "/\\\N{FRACTION SLASH}\N{DIVISION SLASH}\N{FULLWIDTH SOLIDUS}"
# A mark with no letter on one side is a quotation mark or a dash, as in `'tis -- so`.
_WORD = re.compile(r"\w+(?:['-]\w+)*")


def normalise(text: str, language: str) -> str:
    """Lower-case words of the language's letters, with single spaces between them.

    >>> normalise("It’s a well-known Café—isn't it?", "en")
    "it's a well-known cafe isn't it"
    """
    if language not in ALPHABETS:
        raise CorpusError(f"Unknown language {language!r}. Choose from: {', '.join(ALPHABETS)}.")
    # Composed, so that "e" with a combining accent is the alphabet's "é".
    composed = unicodedata.normalize("NFC", text.lower())
    spelled = "".join(_spell(character, language) for character in composed)
    return " ".join(_WORD.findall(spelled))


@functools.cache
def _spell(character: str, language: str) -> str:
    category = unicodedata.category(character)
    if character in ALPHABETS[language]:
        return character
    if character in _APOSTROPHES:
        return "'"
    if character in _HYPHENS:
        return "-"
    if character.isspace() or character in _SLASHES or category == "Pd":
        return " "
    # Only letters and their marks: anyascii would also turn "€" and emoji into words.
    if category[0] in "LM":
        return re.sub("[^a-z]", "", anyascii(character).lower())
    return ""
