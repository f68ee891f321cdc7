"""An ARPA model of words, as flashlight's beam search asks for it: token by token.

flashlight's own search over words can write only those that the model knows. This one can write a
name that it hears clearly.
"""

import functools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flashlight.lib.text.decoder import LM, LMState
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from fl_jax.errors import UsageError
from fl_jax.scoring.arpa import copy_arpa
from fl_jax.speech.vocabularies import lowering_for

_UNKNOWN = "<unk>"
_MARKS = (_UNKNOWN, "<UNK>", "<s>", "</s>")
# The log₁₀ probability of each letter of a word that the model lacks: one of about 30.
_UNKNOWN_LETTER = -1.5
# KenLM's for <unk> where a file has none would forbid every new word.
_LEAST_LIKELY = -10.0


class _Path(NamedTuple):
    """What a path has written.

    Attributes:
      history: KenLM's state after its whole words.
      foreseen: What the `unfinished` word has been charged, so that paths compare fairly.
    """

    history: Any
    unfinished: str
    foreseen: float


class WordScorer(LM):
    """Letter case does not matter. `pieces` has what each token writes."""

    def __init__(self, arpa: Path, pieces: Sequence[str], weight: float, bonus: float) -> None:
        LM.__init__(self)
        self._pieces, self._weight, self._bonus = pieces, weight * math.log(10), bonus
        self._lower = functools.lru_cache(maxsize=2**16)(lowering_for(pieces))
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as copy:
            # From the least likely up, so that the likeliest spelling or completion is what stays.
            unigrams = sorted(x for x in copy_arpa(arpa, copy.file) if x[1] not in _MARKS)
            copy.flush()
            words = [_UNKNOWN, *dict.fromkeys(word for _, word in unigrams)]
            try:
                self._model = KenLM(copy.name, Dictionary(words))
            except (RuntimeError, ValueError) as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise UsageError(f"Cannot use the language model {arpa}: {cause:.200}") from error
        self._numbers = {self._lower(word): number for number, word in enumerate(words)}
        self._likeliest: dict[str, float] = {}
        for chance, word in unigrams:
            small = self._lower(word)
            self._likeliest |= {small[:end]: chance for end in range(1, len(small) + 1)}
        self._new_word = max(self._model.score(self._model.start(True), 0)[1], _LEAST_LIKELY)
        # By flashlight's state: its path, and the score of the token that led there.
        self._paths: dict[LMState, tuple[_Path, float]] = {}

    def start(self, start_with_nothing: bool) -> LMState:
        state = LMState()
        self._paths = {state: (_Path(self._model.start(False), "", 0.0), 0.0)}
        return state

    def score(self, state: LMState, token: int) -> tuple[LMState, float]:
        after = state.child(token)
        if after not in self._paths:
            self._paths[after] = self._write(self._paths[state][0], self._pieces[token])
        return after, self._paths[after][1]

    def finish(self, state: LMState) -> tuple[LMState, float]:
        path, score = self._write(self._paths[state][0], " ")
        return state.child(-1), score + self._weight * self._model.finish(path.history)[1]

    def _write(self, path: _Path, piece: str) -> tuple[_Path, float]:
        """The path with that piece, and the change in its score."""
        *finished, unfinished = (path.unfinished + piece).split(" ")
        history, score = path.history, -path.foreseen
        for word in map(self._lower, filter(None, finished)):
            history, chance = self._model.score(history, self._numbers.get(word, 0))
            if word not in self._numbers:
                chance = max(chance, _LEAST_LIKELY) + _UNKNOWN_LETTER * len(word)
            score += self._weight * chance + self._bonus
        foreseen = self._weight * self._foresee(self._lower(unfinished)) if unfinished else 0.0
        return _Path(history, unfinished, foreseen), score + foreseen

    def _foresee(self, start: str) -> float:
        return self._likeliest.get(start, self._new_word + _UNKNOWN_LETTER * len(start))
