"""A language model as flashlight's beam search asks for it: token by token.

The probability of a text is the sum over its readings, which are the sequences of the model's units
that spell it. So the units need not be the recogniser's tokens, and a word may have many spellings.

flashlight's own search over words can write only those that the model knows. This one can write a
name that it hears clearly.
"""

import collections
import enum
import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import regex
from flashlight.lib.text.decoder import LM, LMState

from fl_jax.errors import users_mistake
from fl_jax.speech.decoding.ngrams import END, START, UNKNOWN, Ngrams
from fl_jax.speech.decoding.spellings import LEAST_LIKELY, Spellings
from fl_jax.speech.scores.error_rates import UNSPACED

_is_unspaced = functools.cache(regex.compile(UNSPACED).match)
# Of the readings with the same unfinished unit. Any other may be the only one that can go on.
_READINGS_KEPT = 4

# The last whole units, the text after them, and the log₁₀ probability of the whole ones.
_Reading = tuple[tuple[int, ...], str, float]


class _Gap(enum.IntEnum):
    """What stands between the text so far and its next letter."""

    NONE = enum.auto()
    FREE = enum.auto()  # A word may end here or not: at the start, and in a script without spaces.
    DUE = enum.auto()  # A space, which is read with that letter, since it may end the text instead.
    READ = enum.auto()


# With the readings' probabilities as shares, so that paths which end alike are equal.
_Path = tuple[tuple[_Reading, ...], _Gap]


class TextScorer(LM):
    """`pieces` has what each token writes."""

    def __init__(self, file: Path, pieces: Sequence[str], weight: float, bonus: float) -> None:
        LM.__init__(self)
        self._ngrams, self._weight, self._bonus = Ngrams(file), weight * math.log(10), bonus
        with users_mistake(f"Cannot use the language model {file}: "):
            self._spellings = Spellings(self._ngrams, pieces)
        self._write = functools.lru_cache(maxsize=2**14)(self._with_piece)
        # By flashlight's state.
        self._paths: dict[LMState, _Path] = {}
        self.forget()

    def forget(self) -> None:
        """The next search starts a text."""
        self._settled: _Path = (((START,), "", 0.0),), _Gap.FREE

    def settle(self, tokens: Iterable[int]) -> None:
        """The next search goes on after these."""
        for token in tokens:
            self._settled = self._write(self._settled, self._spellings.pieces[token])[0]

    def start(self, start_with_nothing: bool) -> LMState:
        state = LMState()
        self._paths = {state: self._settled}
        return state

    def score(self, state: LMState, token: int) -> tuple[LMState, float]:
        after = state.child(token)
        self._paths[after], score = self._write(self._paths[state], self._spellings.pieces[token])
        return after, score

    def finish(self, state: LMState) -> tuple[LMState, float]:
        (readings, gap), score = self._write(self._paths[state], " ")
        if gap != _Gap.READ:
            readings = (*readings, *self._read(readings, " "))
        ends = [p + self._ngrams.chance((*units, END)) for units, rest, p in readings if not rest]
        return state.child(-1), score + self._weight * _sum(ends)

    def _with_piece(self, path: _Path, piece: str) -> tuple[_Path, float]:
        """The longer path, and the change in its score."""
        readings: Sequence[_Reading] = path[0]
        gap, kind, words = path[1], self._spellings.kind, 0
        for letter in piece:
            is_unspaced = bool(_is_unspaced(letter))
            words += is_unspaced
            if kind.has_spaces and gap == _Gap.NONE and (letter == " " or is_unspaced):
                words += 1
                gap = _Gap.DUE
            if letter == " ":
                if gap == _Gap.DUE and kind.ends_words:
                    readings, gap = self._read(readings, " "), _Gap.READ
                continue
            if gap in (_Gap.FREE, _Gap.DUE):
                unbroken = readings if gap == _Gap.FREE or is_unspaced else ()
                readings = [*unbroken, *self._read(readings, " ")]
            readings, gap = self._read(readings, letter), _Gap.FREE if is_unspaced else _Gap.NONE
        # An unfinished unit is charged in advance, so that paths compare fairly.
        total = _sum([p + self._spellings.look_ahead(rest) for _, rest, p in readings])
        shares = tuple([(units, rest, p - total) for units, rest, p in readings])
        return (shares, gap), self._weight * total + self._bonus * words

    def _read(self, readings: Sequence[_Reading], letter: str) -> list[_Reading]:
        if letter == " " and not self._spellings.kind.has_spaces:
            return []
        longer = []
        for units, rest, so_far in readings:
            for unit, unfinished, cost in self._spellings.parses(rest + letter):
                if unit is None:
                    longer.append((units, unfinished, so_far + cost))
                    continue
                ngram = (*units, unit)
                chance = self._ngrams.chance(ngram)
                if unit == UNKNOWN:
                    chance = max(chance, LEAST_LIKELY)
                longer.append((ngram[1 - self._ngrams.order :], "", so_far + cost + chance))
        return _merged(longer) if len(longer) > 1 else longer


def _merged(readings: Iterable[_Reading]) -> list[_Reading]:
    """Those that the model cannot tell apart become one, and the likeliest are kept."""
    alike: dict[str, dict[tuple[int, ...], float]] = collections.defaultdict(dict)
    for units, rest, chance in readings:
        chances = alike[rest]
        chances[units] = _sum([chances[units], chance]) if units in chances else chance
    return [
        (units, rest, chances[units])
        for rest, chances in alike.items()
        for units in sorted(chances, key=chances.__getitem__)[-_READINGS_KEPT:]
    ]


def _sum(chances: Sequence[float]) -> float:
    """Of probabilities, in log₁₀."""
    if len(chances) == 1:
        return chances[0]
    most = max(chances)
    return most + math.log10(sum([10 ** (x - most) for x in chances]))
