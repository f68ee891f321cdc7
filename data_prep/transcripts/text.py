"""Transcripts reduced to the words that were said, in characters that a recogniser can write."""

import functools
import re
import unicodedata
from collections.abc import Iterator

from anyascii import anyascii

from ..errors import CorpusError
from .alphabets import ALPHABETS, SPELLING_MARKS, is_letter, lower_case, without_region

__all__ = ["ALPHABETS", "TextRules", "normalise", "rules_for", "spell"]

APOSTROPHES = "'’‘ʼ´`′"
_HYPHENS = "-\N{HYPHEN}\N{NON-BREAKING HYPHEN}"
_LETTER, _APOSTROPHE = r"[^\W\d_]", f"[{APOSTROPHES}]"

_SCORING_MARKER = re.compile(
    r"\b(ignore_time_segment_in_scoring|inter_segment_gap|excluded_region)\b", re.IGNORECASE
)
# <unk>, [background noise], {breath}, ++cough++ and %hesitation, but not `a < b and c > d`.
_TAG = re.compile(
    r"<[^<>\s]{1,40}>|(?<!\w)<(?!\s)[^<>]{1,40}(?<!\s)>"
    r"|\[[^][]{1,40}\]|\{(?!\s)[^{}]{1,40}(?<!\s)\}"
    r"|\+\+\w+\+\+|%hesitation\b",
    re.IGNORECASE,
)
# colo[u]r and [T]he
_LETTERS_IN_BRACKETS = re.compile(
    rf"(?<={_LETTER})\[{_LETTER}{{1,2}}\]|\[{_LETTER}{{1,2}}\](?={_LETTER})"
)
# u.s. and u.s.a, but not a sentence that ends in "a" before one that is only "i".
_ABBREVIATION = re.compile(
    rf"(?<![\w.{APOSTROPHES}])(?:(?:{_LETTER}\.){{2,}}(?:{_LETTER}(?!\w))?)(?!{_LETTER})"
)
# Each matches a contraction that has a space in it, as corpora with tokenised text write them.
_SPACED_CONTRACTIONS = {
    "en": rf"(?<={_LETTER}) +{_APOSTROPHE}(?:s|re|ve|ll|d|m|t)(?![\w{APOSTROPHES}-])",
    "fr": rf"(?<![\w{APOSTROPHES}])(?:[cdjlmnst]|\w*qu){_APOSTROPHE} +(?=[aàâeéèêhiîoôœuy])",
    "it": rf"(?<![\w{APOSTROPHES}])(?:[cdl]|un|quest|\w+ll){_APOSTROPHE} +(?=[aàeèéhioòu])",
    "ca": rf"(?<![\w{APOSTROPHES}])[dlmnst]{_APOSTROPHE} +(?=[aàeèéhiíoòóuú])",
}
_SPACED_NOT = re.compile(
    r"(?<![^ ])(ai|are|ca|could|did|do|does|had|has|have|is|might|must|need|sha|should|was|were"
    r"|wo|would) (?=n't(?![^ ]))"
)


def normalise(text: str, language: str) -> str:
    """Lower-case words of the language's letters, with single spaces between them.

    >>> normalise("It’s a well-known Café—isn't it? [laughter]", "en")
    "it's a well-known cafe isn't it"
    """
    if language not in ALPHABETS:
        raise CorpusError(f"Unknown language {language!r}. Choose from: {', '.join(ALPHABETS)}.")
    return spell(text, ALPHABETS[language], language)


def spell(text: str, alphabet: str, language: str = "") -> str:
    """`normalise` for any alphabet."""
    return rules_for(alphabet, language)(text)


class TextRules:
    """The one set of rules that make training text, for every reader."""

    def __init__(self, alphabet: str, language: str) -> None:
        self._alphabet, self._language = frozenset(alphabet), without_region(language)
        self.spelling = functools.cache(self._spelling)
        self._contraction = re.compile(_SPACED_CONTRACTIONS.get(self._language, "(?!)"))
        # With no letter on one side, these are quotation marks or dashes, as in `'tis -- so`.
        inner = re.escape("'\N{MIDDLE DOT}-")
        self._word = re.compile(f"[^ {inner}{re.escape(SPELLING_MARKS)}](?:[{inner}]?[^ {inner}])*")

    def __call__(self, text: str) -> str:
        *_, (_, tidied) = self.tidying(text)
        return self.words(tidied)

    def tidying(self, text: str) -> Iterator[tuple[str, str]]:
        """Each rule that comes before `words`, with the text after it."""
        yield "scoring markers", (text := _SCORING_MARKER.sub(" ", text))
        yield "brackets in words", (text := _LETTERS_IN_BRACKETS.sub(lambda x: x[0][1:-1], text))
        yield "tags", (text := _TAG.sub(" ", text))
        yield "case", (text := lower_case(text, self._language))
        yield "abbreviations", (text := _ABBREVIATION.sub(_without_stops, text))
        yield "contractions", self._contraction.sub(lambda x: x[0].replace(" ", ""), text)

    def words(self, text: str) -> str:
        spelled = " ".join(self._word.findall("".join(map(self.spelling, text))))
        if (composed := unicodedata.normalize("NFC", spelled)) != spelled:
            return self.words(composed)  # What stood between a letter and its accent is gone.
        return self.with_contractions_joined(spelled)

    def with_contractions_joined(self, words: str) -> str:
        return _SPACED_NOT.sub(r"\1", words) if self._language == "en" else words

    def _spelling(self, character: str) -> str:
        """Only a letter, or what lies within a word, may vanish. All else parts two words."""
        if character in self._alphabet:
            return character
        if character in APOSTROPHES:
            return "'"
        if character in _HYPHENS:
            return "-"
        if is_letter(character):
            # Only for letters: anyascii would also turn "€" and emoji into words.
            return self._kept(anyascii(character)) or self._without_accents(character)
        is_invisible = unicodedata.category(character) == "Cf"
        is_catalan_dot = character == "\N{MIDDLE DOT}" and self._language == "ca"
        return "" if (is_invisible or is_catalan_dot) and character != "\u200b" else " "

    def _without_accents(self, letter: str) -> str:
        forms = (unicodedata.normalize(form, letter) for form in ("NFKC", "NFKD"))
        return next(filter(None, map(self._kept, forms)), "")

    def _kept(self, letters: str) -> str:
        return "".join(x for x in letters.lower() if x in self._alphabet and is_letter(x))


rules_for = functools.lru_cache(maxsize=16)(TextRules)


def _without_stops(abbreviation: re.Match[str]) -> str:
    """The last stays, to part it from what follows."""
    letters = abbreviation[0].replace(".", "")
    is_ended = abbreviation[0].endswith(".") and not re.match(
        rf"[{APOSTROPHES}-]", abbreviation.string[abbreviation.end() :]
    )
    return f"{letters}." if is_ended else letters
