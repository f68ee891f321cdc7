"""What references and hypotheses alike go through before they are compared.

The standard rules begin as those of the training text do. But they keep what a model cannot write,
or "pay 50" would pass for "pay 15".
"""

import functools
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import regex

from fl_jax.checks import require_choice
from fl_jax.data_prep.storage import upgrade
from fl_jax.data_prep.transcripts.alphabets import SPELLING_MARKS, is_letter
from fl_jax.data_prep.transcripts.spoken import is_optional
from fl_jax.data_prep.transcripts.text import APOSTROPHES, GERESH, GERSHAYIM, TextRules, settled
from fl_jax.errors import users_mistake
from fl_jax.speech.languages import language_code
from fl_jax.speech.scores.error_rates import UNSPACED

STANDARD, WHISPER = "standard", "whisper"
# A score's name has the version of its rules. Raise it when they change.
_NAMES = {STANDARD: "standard-2", WHISPER: "whisper"}

_WHISPER_SPLITS_LETTERS = ("zh", "ja", "th", "lo", "my")

# Those that are said aloud. Each is a word.
_SYMBOL = r"(?<![\w-])-\p{Sc}|[\p{Sc}%‰&+=°@]"


class Normalizer(NamedTuple):
    """Scores are comparable only if their normalizers have the same `name`."""

    name: str
    apply: Callable[[str], str]


def normalizer_for(corpus: dict[str, Any], kind: str = STANDARD) -> Normalizer:
    """`corpus` is its report."""
    with users_mistake():
        require_choice("normalizer", kind, (STANDARD, WHISPER))
    language = language_code(corpus["language"])
    rules = _whispers(language) if kind == WHISPER else _Standard(corpus["alphabet"], language)
    if upgrade.has_transcripts(corpus):
        return Normalizer(_NAMES[kind], rules)
    return Normalizer(f"{_NAMES[kind]}-stored", lambda text: rules(upgrade.as_stored(text, corpus)))


def _whispers(language: str) -> Callable[[str], str]:
    """As in appendix C of arXiv:2212.04356."""
    from whisper_normalizer import basic, english

    if language == "en":
        rules = english.EnglishTextNormalizer()
    else:
        rules = basic.BasicTextNormalizer(split_letters=language in _WHISPER_SPLITS_LETTERS)
    return lambda text: " ".join(rules(text).split())


class _Standard:
    """Words and numbers in lower case, without punctuation.

    >>> _Standard("abcdefghijklmnopqrstuvwxyz", "en")("'It’s a well-known café: $1,500.50!'")
    "it's a well known cafe $ 1500.50"
    """

    def __init__(self, alphabet: str, language: str) -> None:
        self._rules = TextRules(alphabet, language)
        self._alphabet = alphabet
        self._language = language
        self._spelling = functools.cache(self._find_spelling)
        marks = regex.escape("".join(set(alphabet) & set(SPELLING_MARKS)) + GERESH)
        letter = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{UNSPACED}]"
        joint = rf"['{GERSHAYIM}]|(?<=\d)[.,](?=\d)" + ("|·" if language == "ca" else "")
        edge = self._rules.edge
        start_of_number = r"(?:(?<![\w.,-])(?:-?\.|-)(?=\d))?"  # As in -5 and .5
        word = rf"{start_of_number}{edge}{letter}(?:(?:{joint})?{letter}|[{marks}])*{edge}"
        self._words = regex.compile(rf"(?V1){word}|(?=\w){UNSPACED}\p{{M}}*|{_SYMBOL}")

    def __call__(self, text: str) -> str:
        *_, (_, text) = self._rules.tidying(text)
        return settled(self._in_words, text)

    def _in_words(self, text: str) -> str:
        text = self._rules.with_true_apostrophes("".join(map(self._spelling, text)))
        text = self._rules.with_whole_numbers(text)
        words = self._words.findall(unicodedata.normalize("NFC", text))
        return self._rules.with_contractions_joined(" ".join(words))

    def _find_spelling(self, character: str) -> str:
        """A foreign letter is written as in the training text, unless it would then be lost."""
        if character in self._alphabet:
            return character
        if is_optional(character) or unicodedata.category(character) == "Cf":
            return self._rules.spelling(character)
        if character in APOSTROPHES:
            return "'"
        if is_letter(character):
            return self._rules.spelling(character) or character
        if character == "\N{MINUS SIGN}":
            return "-"
        if character.isdecimal():
            return str(unicodedata.decimal(character))
        return unicodedata.normalize("NFKC", character) if not character.isnumeric() else character
