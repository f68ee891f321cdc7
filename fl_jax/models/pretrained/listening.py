"""Asks a public model what its files may have wrong: its blank, and the language that it hears."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy import special

from fl_jax.errors import UsageError
from fl_jax.execution.programs import jit_by_value
from fl_jax.models.pretrained.checkpoint import CONFIG, Checkpoint
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.pretrained.families import Pretrained, model_of, without_adapters
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.whisper.model import WhisperModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.front_end import SAMPLE_RATE, position_count

log = logging.getLogger(__name__)

_SAMPLES = 5 * SAMPLE_RATE
# Of the frames, the least in which a CTC model writes its blank.
_BLANK_IN_HISS, _BLANK_IN_SPEECH = 0.9, 0.25


def with_emitted_blank(
    checkpoint: Checkpoint, clips: Sequence[np.ndarray], *, is_private: bool = False
) -> Checkpoint:
    """With the token that the model writes between letters as its `pad_token_id`.

    A trained model answers hiss with it, so `clips` are tried only where that shows nothing. No
    clip may shape a private model, so there they can only refuse it.
    """
    model = model_of(without_adapters(checkpoint), Tuning(selection=None))
    assert isinstance(model, PretrainedCtc)
    stated = model.tokenizer.blank
    pieces = list(map(model.tokenizer.piece, range(model.tokenizer.size)))
    logits = jit_by_value(lambda params, batch: (model.logits(params, batch), model.real(batch)))
    apply = _on_clips(model, logits)
    silent = [not any(x.isalnum() or x in " '-" for x in piece) for piece in pieces]

    def emitted(clips: Sequence[np.ndarray], least: float) -> int | None:
        frames = np.concatenate([scores[real] for scores, real in map(apply, clips)])
        shares = (special.softmax(frames, axis=1) > 0.5).mean(axis=0) * silent
        return int(shares.argmax()) if shares.max() >= least else None

    blank = emitted([np.random.default_rng(0).normal(0, 1e-3, _SAMPLES)], _BLANK_IN_HISS)
    needs_clips = blank is None
    if needs_clips and clips:
        blank = emitted(clips, _BLANK_IN_SPEECH)
    if blank is None or blank == stated:
        return checkpoint
    if pieces[blank] or (is_private and needs_clips):
        raise UsageError(
            f"{checkpoint.source.name} writes token {blank} as its blank, where its pad_token_id "
            f"is {stated}. Correct that, and its tokenizer's pad_token, in a copy."
        )
    log.warning(
        "%s writes token %d as its blank, where its pad_token_id is %d. The run takes %d.",
        *(checkpoint.source.name, blank, stated, blank),
    )
    return checkpoint.with_documents({CONFIG: checkpoint.config | {"pad_token_id": blank}})


def language_chances(model: WhisperModel, clips: Sequence[np.ndarray]) -> dict[int, float]:
    """Whisper's for each language's token, as a mean over the clips."""
    apply = _on_clips(model, jit_by_value(model.language_logits))
    chances = special.softmax(np.concatenate(list(map(apply, clips))), axis=1).mean(axis=0)
    return dict(zip(model.rules.languages, chances.tolist(), strict=True))


def _on_clips(model: Pretrained, function: Callable) -> Callable[[np.ndarray], Any]:
    """For the start of a clip, in one shape."""
    front_end, params = model.front_end, jax.device_put(model.init(jax.random.key(0)))
    samples = int(min(_SAMPLES, model.most_seconds * SAMPLE_RATE))
    positions = int(position_count(front_end.frame_count(samples), front_end.stride))

    def apply(clip: np.ndarray) -> Any:
        features = front_end(clip[:samples].astype(np.float32))
        batch = Batch.of_rows([features], [], Shape(1, positions, slots=1, labels=0), front_end)
        return jax.device_get(function(params, batch))

    return apply
