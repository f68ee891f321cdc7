"""CTC beam search, by flashlight, with or without a language model."""

import dataclasses
import importlib.util
import math
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from fl_jax.checks import require_count, require_positive
from fl_jax.errors import UsageError, users_mistake
from fl_jax.paths import local_path
from fl_jax.speech.ctc import collapse
from fl_jax.speech.tokenizer import Tokenizer

USUAL_WIDTH, WIDEST = 50, 10_000
USUAL_WEIGHT, USUAL_BONUS = 1.0, 1.0

# In a frame, only the likeliest tokens are tried, and paths this far behind the best are dropped.
TOKENS_TRIED, _MOST_BEHIND = 10, 25.0
# In frames: how much of the best path is settled at a time, and how far past that it is heard.
_STRETCH, _LOOK_AHEAD = 1000, 100


@dataclasses.dataclass(frozen=True)
class Beam:
    """A path scores ln p(audio) + lm_weight × ln p(words) + word_bonus for each word.

    Attributes:
      lm: An ARPA or binary KenLM file. Without one, the words get neither term.
    """

    width: int
    lm: Path | None
    lm_weight: float
    word_bonus: float


def chosen_beam(
    beam: int | None = None,
    lm: str | Path | None = None,
    lm_weight: float | None = None,
    word_bonus: float | None = None,
) -> Beam | None:
    """From a user's options. None is greedy decoding."""
    if lm is None and (lm_weight, word_bonus) != (None, None):
        raise UsageError("--lm-weight and --word-bonus need a language model: give one as --lm.")
    if beam is None and lm is None:
        return None
    chosen = Beam(
        USUAL_WIDTH if beam is None else beam,
        None if lm is None else local_path(lm),
        USUAL_WEIGHT if lm_weight is None else lm_weight,
        USUAL_BONUS if word_bonus is None else word_bonus,
    )
    with users_mistake():
        require_count("--beam", chosen.width, most=WIDEST)
        require_positive("--lm-weight", chosen.lm_weight, or_zero=True)
    if not math.isfinite(chosen.word_bonus):
        raise UsageError(f"--word-bonus must be a finite number; got {word_bonus}")
    if not importlib.util.find_spec("flashlight"):
        raise UsageError("Beam search needs flashlight-text, which exists for Python up to 3.12.")
    return chosen


class BeamSearch:
    """flashlight keeps every path that it tries, so it is given a stretch of frames at a time."""

    def __init__(self, tokenizer: Tokenizer, beam: Beam) -> None:
        from flashlight.lib.text import decoder

        from fl_jax.speech.decoding.language_model import TextScorer

        self._size, self._blank = tokenizer.size, tokenizer.blank
        pieces = list(map(tokenizer.piece, range(tokenizer.size)))
        self._scorer = beam.lm and TextScorer(beam.lm, pieces, beam.lm_weight, beam.word_bonus)
        options = decoder.LexiconFreeDecoderOptions(
            beam_size=beam.width,
            beam_size_token=min(TOKENS_TRIED, len(pieces)),
            beam_threshold=_MOST_BEHIND,
            lm_weight=1.0,
            sil_score=0.0,
            log_add=True,
            criterion_type=decoder.CriterionType.CTC,
        )
        self._decoder = decoder.LexiconFreeDecoder(
            options, self._scorer or decoder.ZeroLM(), self._blank, self._blank, []
        )

    def __call__(self, frames: Float[np.ndarray, "frames twice_tried"]) -> Int[np.ndarray, " path"]:
        """The best path. A frame has the log-probabilities of the tokens to try, then those."""
        if not (len(frames) and np.isfinite(frames).all()):
            return np.zeros(0, int)
        if self._scorer:
            self._scorer.forget()
        settled: list[int] = []
        while len(frames) - len(settled) > _STRETCH + _LOOK_AHEAD:
            path = self._best_path(frames[len(settled) :][: _STRETCH + _LOOK_AHEAD], is_last=False)
            # A search starts as if after a blank, so that is the place to stop.
            ends = range(_STRETCH, _STRETCH // 2, -1)
            path = path[: next((x for x in ends if path[x - 1] == self._blank), _STRETCH)]
            if self._scorer:
                self._scorer.settle(collapse(np.array(path), self._blank))
            settled += path
        settled += self._best_path(frames[len(settled) :], is_last=True)
        return np.array(settled)

    def _best_path(self, frames: np.ndarray, is_last: bool) -> list[int]:
        """A token for each frame."""
        tried, tokens = np.split(frames, 2, axis=1)
        scores = np.full((len(frames), self._size), -np.inf, np.float32)
        np.put_along_axis(scores, tokens.astype(int), tried, axis=1)
        self._decoder.decode_begin()
        self._decoder.decode_step(scores.ctypes.data, *scores.shape)
        if is_last:
            self._decoder.decode_end()
        best = max(self._decoder.get_all_final_hypothesis(), key=lambda path: path.score)
        return best.tokens[1 : 1 + len(frames)]
