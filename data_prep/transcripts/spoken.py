"""What a transcript holds that nobody said. Training and scoring both drop it, and only here."""

import re
import unicodedata
from collections.abc import Iterator

import regex

LETTER = r"[^\W\d_]"

_SCORING_MARKER = re.compile(
    r"\b(ignore_time_segment_in_scoring|inter_segment_gap|excluded_region)\b", re.IGNORECASE
)
# the(2), for the second way to say it in a dictionary.
_PRONUNCIATION = re.compile(rf"(?:(?<={LETTER})|(?<={LETTER}['.]))\(\d\d?\)(?!\w)")
# colo[u]r and [T]he
_LETTERS_IN_BRACKETS = regex.compile(r"(?<=\p{LC})\[\p{LC}{1,2}\]|\[\p{LC}{1,2}\](?=\p{LC})")
# The brackets that held a tag, the mark that followed it, and the gap that it left before one.
_SCRAPS = re.compile(r"\( +\)|^[ .,;:?!]+| {2,}(?=[.,;:?!])")
_NUMBER_IN_BRACKETS = re.compile(r"[<\[{]([\d\s.,]+)[>\]}]")
# <unk>, [background noise], {breath}, ++cough++ and %hesitation, but not `a < b and c > d`.
_TAG = re.compile(
    r"<[^<>\s]{1,40}>|(?<!\w)<(?!\s)[^<>]{1,40}(?<!\s)>"
    r"|\[[^][]{1,40}\]|\{(?!\s)[^{}]{1,40}(?<!\s)\}"
    r"|\+\+\w+\+\+|%hesitation\b",
    re.IGNORECASE,
)
# A writer may leave these out: accents that mark stress, vowel points and Arabic's tatweel.
_OPTIONAL = regex.compile(
    r"[[\p{Mn}&&[\p{scx=Arabic}\p{scx=Hebrew}\p{scx=Syriac}]]\u0300-\u036f\u0640\ufe00-\ufe0f]",
    regex.V1,
)


def dropping(text: str) -> Iterator[tuple[str, str]]:
    """Each rule, with the text after it."""
    yield "scoring markers", (text := _SCORING_MARKER.sub(" ", text))
    yield "pronunciations' numbers", (text := _PRONUNCIATION.sub("", text))
    yield "brackets in words", (text := _LETTERS_IN_BRACKETS.sub(lambda x: x[0][1:-1], text))
    yield "tags", _TAG.sub(" ", _NUMBER_IN_BRACKETS.sub(r" \1 ", text))


def spoken(transcript: str) -> str:
    """With its digits, capitals and marks.

    >>> spoken("{BREATH} The(2) bridge, of 50 years [noise].")
    'The bridge, of 50 years.'
    """
    *_, (_, text) = dropping(transcript)
    if text != transcript:
        text = _SCRAPS.sub("", text)
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_optional(character: str) -> bool:
    """Whether a word is the same without it, unless the language's alphabet has it."""
    return bool(_OPTIONAL.match(character))
