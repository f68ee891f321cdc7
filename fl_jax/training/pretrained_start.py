"""Makes a pretrained model ready for a run: its depth, head, language and adapters."""

import logging
from typing import Any

from fl_jax.config.settings import Config, Model, Tokens
from fl_jax.errors import UsageError
from fl_jax.models.pretrained import families
from fl_jax.models.pretrained.checkpoint import GENERATION, Checkpoint
from fl_jax.models.pretrained.wav2vec2.model import HEAD, Wav2Vec2Model, with_blocks, with_new_head
from fl_jax.models.pretrained.whisper.model import in_language
from fl_jax.privacy.seeds import Purpose, generator
from fl_jax.speech.augment import SpecAugment
from fl_jax.training.assembly import build_pretrained

log = logging.getLogger(__name__)


def prepared_for_run(start: Checkpoint, config: Config, corpus: dict[str, Any]) -> Checkpoint:
    """`corpus` is its report."""
    _check_settings(config)
    rng = generator(config.seed, Purpose.INITIAL_WEIGHTS)
    needs_head = config.new_head or not families.has_head(start)
    with families.understood(start):
        if families.is_whisper(start):
            start = _whisper(start, config, config.pretrained.language or corpus["language"])
        else:
            if config.pretrained.blocks:
                start = with_blocks(start, config.pretrained.blocks)
            if needs_head:
                start = with_new_head(start, corpus["alphabet"], rng)
    start = start.with_weights(config.lora.factors(families.model_of(start).matrices, rng))
    model = build_pretrained(config, start)
    if isinstance(model, Wav2Vec2Model):
        model.require_vocabulary()
    if needs_head and HEAD in model.frozen:
        raise UsageError("The new head would stay random. Add lm_head.* to `train`.")
    return start


def _whisper(start: Checkpoint, config: Config, language: str) -> Checkpoint:
    if config.new_head or config.pretrained.blocks:
        raise UsageError("new_head and pretrained.blocks are for wav2vec2, not for Whisper.")
    chosen = in_language(start, language)
    if chosen is start and start.document(GENERATION).get("lang_to_id"):
        raise UsageError(
            f"{start.source.name} does not know the language {language!r}. Set "
            "pretrained.language to the code of one that is close, such as en."
        )
    return chosen


def _check_settings(config: Config) -> None:
    if config.tokenizer != Tokens() or config.model.custom:
        raise UsageError(
            f"{config.init_from} has its own network and tokenizer: leave `tokenizer` and "
            "model.custom out."
        )
    usable = Model(dtype=config.model.dtype, remat=config.model.remat)
    if config.model != usable or config.augment != SpecAugment():
        log.warning("A pretrained model ignores `augment`, and `model` but for dtype and remat.")
