"""Transcripts reduced to the words that were said, in characters that a recogniser can write."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator

import regex
from anyascii import anyascii

from .alphabets import SPELLING_MARKS, is_letter, lower_case, without_region
from .spoken import LETTER, dropping, is_optional

APOSTROPHES = "'’‘ʼ´`′"
_HYPHENS = "-\N{HYPHEN}\N{NON-BREAKING HYPHEN}"
_APOSTROPHE = f"[{APOSTROPHES}]"
GERESH, GERSHAYIM = "\N{HEBREW PUNCTUATION GERESH}", "\N{HEBREW PUNCTUATION GERSHAYIM}"
# In these, an apostrophe at a word's edge is mostly a quotation mark. Italian has "po'".
_NO_EDGE_APOSTROPHES = ("", "en", "fr", "de", "es", "pt")
_MOST_PASSES = 8

_QUOTED = regex.compile(r"(?<![\w'])'(?=\w)((?:[^']|(?<=\w)'(?=\w))*)'(?![\w'])")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_TYPED_GERESH = regex.compile(r"(?<=\p{Hebrew})'")
_TYPED_GERSHAYIM = regex.compile(r"""(?<=\p{Hebrew})(?:"|'')(?=\p{Hebrew})""")
# u.s. and u.s.a, but not a sentence that ends in "a" before one that is only "i".
_ABBREVIATION = re.compile(
    rf"(?<![\w.{APOSTROPHES}])(?:(?:{LETTER}\.){{2,}}(?:{LETTER}(?!\w))?)(?!{LETTER})"
)
# Each matches a contraction that has a space in it, as corpora with tokenised text write them.
_SPACED_CONTRACTIONS = {
    "en": rf"(?<={LETTER}) +{_APOSTROPHE}(?:s|re|ve|ll|d|m|t)(?![\w{APOSTROPHES}-])",
    "fr": rf"(?<![\w{APOSTROPHES}])(?:[cdjlmnst]|\w*qu){_APOSTROPHE} +(?=[aàâeéèêhiîoôœuy])",
    "it": rf"(?<![\w{APOSTROPHES}])(?:[cdl]|un|quest|\w+ll){_APOSTROPHE} +(?=[aàeèéhioòu])",
    "ca": rf"(?<![\w{APOSTROPHES}])[dlmnst]{_APOSTROPHE} +(?=[aàeèéhiíoòóuú])",
}
_SPACED_NOT = re.compile(
    r"(?<![^ ])(ai|are|ca|could|did|do|does|had|has|have|is|might|must|need|sha|should|was|were"
    r"|wo|would) (?=n't(?![^ ]))"
)


class TextRules:
    """The one set of rules that reduce a transcript to an alphabet, for training and for scoring.

    They give lower-case words of the alphabet's letters, with single spaces between them.

    >>> TextRules("abcdefghijklmnopqrstuvwxyz", "en")("It’s a well-known Café—isn't it? [laughter]")
    "it's a well-known cafe isn't it"

    Args:
      can_write: For a model that has more than the alphabet: whether it has a character.
      keeps_case: It has capitals too.
    """

    def __init__(
        self,
        alphabet: str,
        language: str,
        can_write: Callable[[str], bool] = lambda _: False,
        *,
        keeps_case: bool = False,
    ) -> None:
        self._alphabet, self._language = frozenset(alphabet), without_region(language)
        self._can_write, self._keeps_case = can_write, keeps_case
        self._plain = frozenset(filter(str.isalpha, alphabet)).difference(APOSTROPHES) | {" "}
        self.spelling = functools.cache(self._spelling)
        self._contraction = re.compile(_SPACED_CONTRACTIONS.get(self._language, "(?!)"), re.I)
        self.edge = "" if self._language in _NO_EDGE_APOSTROPHES else "'?"
        # With no letter on one side, these are quotation marks or dashes, as in `'tis -- so`.
        inner = re.escape("'\N{MIDDLE DOT}-")
        joint = f"(?:(?<=[א-ת])''|[{inner}]?)"
        word = f"[^ {inner}{re.escape(SPELLING_MARKS)}](?:{joint}[^ {inner}])*"
        self._word = re.compile(rf"(?:(?<![^ ])-(?=\d))?{self.edge}{word}{self.edge}")

    def __call__(self, text: str) -> str:
        *_, (_, tidied) = self.tidying(text)
        return self.words(tidied)

    def tidying(self, text: str) -> Iterator[tuple[str, str]]:
        """Each rule that comes before `words`, with the text after it."""
        yield from (steps := list(dropping(text)))
        text = unicodedata.normalize("NFC", steps[-1][1])
        yield "case", (text := text if self._keeps_case else lower_case(text, self._language))
        if not self._can_write("."):
            yield "abbreviations", (text := _ABBREVIATION.sub(_without_stops, text))
        yield "contractions", self._contraction.sub(_without_spaces, text)

    def with_true_apostrophes(self, text: str) -> str:
        """Without those that are quotation marks. Keyboards give Hebrew's two marks as such."""
        if text.isascii() and "'" not in text:
            return text
        text = "".join("'" if x in APOSTROPHES and x not in self._alphabet else x for x in text)
        text = _QUOTED.sub(r" \1 ", with_gershayim(text))
        return _TYPED_GERESH.sub(GERESH, text)

    def words(self, text: str) -> str:
        return settled(self._in_words, text, self._plain)

    def _in_words(self, text: str) -> str:
        text = self.with_true_apostrophes(text) if self.edge else text
        text = text if self._can_write(",") else self.with_whole_numbers(text)
        spelled = " ".join(self._word.findall("".join(map(self.spelling, text))))
        return self.with_contractions_joined(unicodedata.normalize("NFC", spelled))

    def with_whole_numbers(self, text: str) -> str:
        return _THOUSANDS.sub("", text) if self._language == "en" else text

    def with_contractions_joined(self, words: str) -> str:
        words = self._contraction.sub(_without_spaces, words)
        return _SPACED_NOT.sub(r"\1", words) if self._language == "en" else words

    def _spelling(self, character: str) -> str:
        """Only a letter, or what lies within a word, may vanish. All else parts two words."""
        if character in self._alphabet:
            return character
        if character in APOSTROPHES or character == GERESH:
            return "'"
        if character == GERSHAYIM:
            return "''"
        if character in _HYPHENS:
            return "-"
        if self._can_write(character):
            return character
        if character.isdecimal() and self._can_write(digit := str(int(character))):
            return digit
        if is_optional(character):
            return ""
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


def with_gershayim(text: str) -> str:
    return _TYPED_GERSHAYIM.sub(GERSHAYIM, text)


def settled(rule: Callable[[str], str], text: str, plain: frozenset[str] = frozenset()) -> str:
    """Once a mark is gone, what stood on either side may be a quotation, or a letter's accent.

    A result that has only `plain` characters has no mark left, and so needs no further pass.
    """
    for _ in range(_MOST_PASSES):
        if text == (text := rule(text)) or plain.issuperset(text):
            break
    return text


def _without_spaces(contraction: re.Match[str]) -> str:
    return contraction[0].replace(" ", "")


def _without_stops(abbreviation: re.Match[str]) -> str:
    """The last stays, to part it from what follows."""
    letters = abbreviation[0].replace(".", "")
    is_ended = abbreviation[0].endswith(".") and not re.match(
        rf"[{APOSTROPHES}-]", abbreviation.string[abbreviation.end() :]
    )
    return f"{letters}." if is_ended else letters
