"""The letters of a language. Every language also has the space, the hyphen and the apostrophe."""

import re
import string
import unicodedata

from .errors import CorpusError

ALPHABETS: dict[str, str] = {
    "en": string.ascii_lowercase,
    "fr": string.ascii_lowercase + "àâæçèéêëîïôùûüÿœ",
    "de": string.ascii_lowercase + "ßäöü",
}


def choose_alphabet(language: str, typed: str | None) -> str:
    """The letters that the user typed, or else the language's own.

    >>> choose_alphabet("es", "A-E, ñ")
    'abcdeñ'
    """
    if typed is not None:
        return _parse(typed)
    without_region = re.split("[-_]", language.lower())[0]
    if without_region not in ALPHABETS:
        raise CorpusError(
            f"No alphabet is built in for the language {language!r}. Give its letters, as in "
            f"--alphabet a-zñáéíóú, or choose a --language from: {', '.join(ALPHABETS)}."
        )
    return ALPHABETS[without_region]


def is_letter(character: str) -> bool:
    """Marks count, since many scripts write their vowels with them."""
    return unicodedata.category(character)[0] in "LM"


def _parse(typed: str) -> str:
    composed = unicodedata.normalize("NFC", typed.lower())
    expanded = re.sub(r"([^\s,'])-([^\s,'])", _expand_range, composed)
    letters = "".join(dict.fromkeys(re.sub(r"[\s,'’-]", "", expanded)))
    if not letters or not all(map(is_letter, letters)):
        raise CorpusError(f"--alphabet is {typed!r}. Give letters only, as in a-zñáéíóú.")
    return letters


def _expand_range(ends: re.Match[str]) -> str:
    first, last = map(ord, ends.groups())
    if first > last:
        raise CorpusError(f"The range {ends[0]} in --alphabet runs backwards. Swap its ends.")
    return "".join(map(chr, range(first, last + 1)))
