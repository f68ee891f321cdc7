"""The text that each unit of a language model stands for, as a recogniser would write it."""

import collections
import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex

from fl_jax.speech.decoding.ngrams import END, UNKNOWN, Ngrams
from fl_jax.speech.decoding.unit_kinds import MARK, kind_of
from fl_jax.speech.vocabularies import lowering_for

# KenLM's for <unk> where a file has none would forbid every new word.
LEAST_LIKELY = -10.0
# The log₁₀ probability of each letter of a unit that the model lacks: one of about 30.
_NEW_LETTER = -1.5
# A new word is remembered up to this length, and then as a letter that no unit has.
_LONGEST_NEW, _NO_LETTER = 50, "\0"
_JOINS_THE_LAST = regex.compile(r"[\p{M}\p{Hangul_Syllable_Type=V}]")


class Parse(NamedTuple):
    """What some text can be: a whole `unit`, or else the start of one, which is `unfinished`.

    Attributes:
      cost: The log₁₀ probability of its spelling, which is 0 if the model has it.
    """

    unit: int | None
    unfinished: str
    cost: float


class Spellings:
    """`pieces` has what each of the recogniser's tokens writes, in the form of the units' texts."""

    def __init__(self, ngrams: Ngrams, pieces: Sequence[str]) -> None:
        units = ngrams.units
        unigrams = {n: ngrams.chance((n,)) for n in range(END + 1, len(units))}
        small, written = _forms(pieces, [x for x in units if not MARK.fullmatch(x)])
        chances: dict[str, float] = collections.defaultdict(float)
        for number, chance in unigrams.items():
            chances[small(units[number])] += 10**chance
        pieces = [regex.sub(r"[\s▁]", " ", piece) for piece in pieces]
        self.kind = kind_of(chances, set(map(small, pieces)))
        self.pieces = list(map(written, pieces))
        self._numbers: dict[str, tuple[int, ...]] = {}
        self._likeliest = {"": 0.0}
        # From the least likely up, so that the likeliest completion is what stays.
        for number in sorted(unigrams, key=unigrams.__getitem__):
            text = self.kind.spell(written(units[number]))
            self._numbers[text] = (*self._numbers.get(text, ()), number)
            self._likeliest |= {text[:end]: unigrams[number] for end in range(1, len(text))}
        self._new = regex.compile(self.kind.new)
        self._new_unit = max(ngrams.chance((UNKNOWN,)), LEAST_LIKELY)
        self.parses = functools.lru_cache(maxsize=2**15)(self._parses)

    def look_ahead(self, unfinished: str) -> float:
        """The log₁₀ probability of the likeliest unit that starts so."""
        known = self._likeliest.get(unfinished)
        return self._new_unit + _spelling_cost(unfinished) if known is None else known

    def _parses(self, text: str) -> list[Parse]:
        parses = [Parse(number, "", 0.0) for number in self._numbers.get(text, ())]
        if not parses and self._new.fullmatch(text):
            parses.append(Parse(UNKNOWN, "", _spelling_cost(text)))
        may_be_new = self._new.fullmatch(f"{text} ")
        if text in self._likeliest or (may_be_new and len(text) <= _LONGEST_NEW):
            parses.append(Parse(None, text, 0.0))
        elif may_be_new:
            parses.append(Parse(None, _NO_LETTER, _spelling_cost(text) - _NEW_LETTER))
        return parses


def _spelling_cost(text: str) -> float:
    return _NEW_LETTER * len(unicodedata.normalize("NFC", text.strip()))


def _forms(
    pieces: Sequence[str], units: Sequence[str]
) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """A text in small letters, and in the form in which pieces and units are compared.

    Neither depends on a letter's neighbours, since the search writes a token at a time.
    """
    ours, theirs = set("".join(pieces)), set("".join(units))
    lower = lowering_for(ours | theirs if "ı" in ours else ours)
    writes_apart = any(map(_JOINS_THE_LAST.match, pieces))

    def as_it_is(text: str) -> str:
        return unicodedata.normalize("NFD" if writes_apart else "NFC", text)

    def small(text: str) -> str:
        return as_it_is(lower(text).replace("ς", "σ"))

    tells_apart = any(x.isupper() and x.lower() in ours for x in ours)
    has_both = any(map(str.isupper, theirs)) and any(map(str.islower, theirs))
    return small, as_it_is if tells_apart and has_both else small
