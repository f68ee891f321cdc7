"""CTC beam search, by flashlight, with or without a language model of words."""

import dataclasses
import functools
import importlib.util
import math
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from fl_jax.checks import require_count, require_positive
from fl_jax.errors import UsageError, users_mistake
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.speech_model import SpeechModel
from fl_jax.paths import local_path
from fl_jax.scoring.decoding import Search, from_logits

USUAL_WIDTH, WIDEST = 50, 10_000
USUAL_WEIGHT, USUAL_BONUS = 1.0, 1.0

# In a frame, only the likeliest tokens are tried, and paths this far behind the best are dropped.
_TOKENS_TRIED, _MOST_BEHIND = 10, 25.0


@dataclasses.dataclass(frozen=True)
class Beam:
    """A path scores ln p(audio) + lm_weight × ln p(words) + word_bonus for each word.

    Attributes:
      lm: An ARPA file. Without one, the words get neither term.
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


def beam_search(model: SpeechModel, beam: Beam) -> Search:
    if not isinstance(model, CtcTraining):
        raise UsageError("--beam and --lm are for CTC models. Whisper is decoded greedily.")
    return from_logits(model, functools.partial(_best_path, model, _flashlights(model, beam)))


def _flashlights(model: CtcTraining, beam: Beam) -> tuple[Any, Any]:
    """Its decoder, and the scorer of words, which must live as long."""
    from flashlight.lib.text import decoder

    from fl_jax.scoring.language_model import WordScorer

    pieces = list(map(model.tokenizer.piece, range(model.tokenizer.size)))
    scorer = decoder.ZeroLM()
    if beam.lm is not None:
        scorer = WordScorer(beam.lm, pieces, beam.lm_weight, beam.word_bonus)
    options = decoder.LexiconFreeDecoderOptions(
        beam_size=beam.width,
        beam_size_token=min(_TOKENS_TRIED, len(pieces)),
        beam_threshold=_MOST_BEHIND,
        lm_weight=1.0,
        sil_score=0.0,
        log_add=True,
        criterion_type=decoder.CriterionType.CTC,
    )
    blank = model.tokenizer.blank
    return decoder.LexiconFreeDecoder(options, scorer, blank, blank, []), scorer


def _best_path(model: CtcTraining, search: tuple[Any, Any], logits: np.ndarray) -> str:
    if not (len(logits) and np.isfinite(logits).all()):
        return ""
    scores = np.ascontiguousarray(special.log_softmax(logits, axis=1), np.float32)
    paths = search[0].decode(scores.ctypes.data, *scores.shape)
    return model.transcript(np.array(max(paths, key=lambda path: path.score).tokens))
