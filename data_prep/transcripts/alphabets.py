"""The letters of a language. Every language also has the space, the hyphen and the apostrophe."""

import re
import string
import unicodedata

from ..errors import CorpusError

ALPHABETS: dict[str, str] = {
    "en": string.ascii_lowercase,
    "fr": string.ascii_lowercase + "àâæçèéêëîïôùûüÿœ",
    "de": string.ascii_lowercase + "ßäöü",
}

# Not letters, but part of a language's spelling: Catalan's middle dot, Hebrew's geresh and
# gershayim, Tibetan's tsheg, Mohawk's colon, and the joiners of Persian and Indic scripts.
SPELLING_MARKS = (
    "\N{MIDDLE DOT}\N{HEBREW PUNCTUATION GERESH}\N{HEBREW PUNCTUATION GERSHAYIM}"
    "\N{TIBETAN MARK INTERSYLLABIC TSHEG}:\N{MODIFIER LETTER COLON}"
    "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
)
_WITH_DOTLESS_I = ("tr", "az", "crh", "gag")
_DOTLESS_I = str.maketrans("Iİ", "ıi")


def choose_alphabet(language: str, typed: str | None) -> str:
    """The letters that the user typed, or else the language's own.

    >>> choose_alphabet("es", "A-E, ñ")
    'abcdeñ'
    """
    if typed is not None:
        return _parse(typed, language)
    if without_region(language) not in ALPHABETS:
        raise CorpusError(
            f"No alphabet is built in for the language {language!r}. Give its letters, as in "
            f"--alphabet a-zñáéíóú, or choose a --language from: {', '.join(ALPHABETS)}."
        )
    return ALPHABETS[without_region(language)]


def without_region(language: str) -> str:
    return re.split("[-_]", language.lower())[0]


def lower_case(text: str, language: str) -> str:
    """Composed, so that "e" with a combining accent is the alphabet's "é".

    >>> lower_case("Ilık İnce", "tr")
    'ılık ince'
    """
    if language in _WITH_DOTLESS_I:
        text = unicodedata.normalize("NFC", text).translate(_DOTLESS_I)
    return unicodedata.normalize("NFC", text.lower())


def is_letter(character: str) -> bool:
    """Marks count, since many scripts write their vowels with them."""
    return unicodedata.category(character)[0] in "LM"


def _parse(typed: str, language: str) -> str:
    composed = unicodedata.normalize("NFC", typed)
    expanded = re.sub(r"([^\s,'])-([^\s,'])", _expand_range, composed)
    # One by one: a capital sigma has two small forms, and neighbours here must not compose.
    small = "".join(lower_case(character, without_region(language)) for character in expanded)
    letters = "".join(dict.fromkeys(re.sub(r"[\s,'’-]", "", small)))
    others = [x for x in letters if not (is_letter(x) or x in SPELLING_MARKS)]
    if others or not any(map(is_letter, letters)):
        cause = f"has {others[0]!r} (U+{ord(others[0]):04X})" if others else "has no letter"
        raise CorpusError(f"--alphabet {cause}. Give letters only, as in a-zñáéíóú.")
    return letters


def _expand_range(ends: re.Match[str]) -> str:
    """The letters from one to another. A script's block also has digits, signs and gaps."""
    first, last = (end.lower()[0] for end in ends.groups())
    if first > last:
        raise CorpusError(f"The range {ends[0]} in --alphabet runs backwards. Swap its ends.")
    between = map(chr, range(ord(first) + 1, ord(last)))
    return "".join([first, *filter(is_letter, between), last])
