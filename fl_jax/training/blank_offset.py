"""Chooses on dev how much to take from the blank's logit.

Training on hard speech teaches a CTC model that the blank is the safe guess, so it drops letters
and spaces. One number puts that right.
"""

import logging

import numpy as np
from jaxtyping import PyTree

from fl_jax.evaluation.decoding.decoder import Decoder, from_logits
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.runs.sources.earlier_speakers import offset_choosers
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)


def choose_blank_offset(setup: Experiment, params: PyTree) -> tuple[float, Transcripts | None]:
    """The one of `pretrained.blank_offsets` with the lowest WER, and among equals the first.

    Beside it is what the model then hears in dev, if dev was decoded for the choice.
    """
    offsets, dev = setup.config.pretrained.blank_offsets, setup.corpus.dev
    if len(offsets) == 1:
        return offsets[0], None
    choosers = offset_choosers(setup.config, setup.corpus, setup.origin.lineage.earlier)
    if not (dev and choosers):
        log.warning(
            "The blank's offset stays at %g: dev has no speaker who is known to be apart from the "
            "training speakers, so a choice on it could reveal them.",
            offsets[0],
        )
        return offsets[0], None
    model = setup.model
    assert isinstance(model, CtcTraining)
    blank = np.arange(model.tokenizer.size) == model.tokenizer.blank

    def for_each_offset(logits: np.ndarray) -> list[str]:
        return [model.transcript((logits - offset * blank).argmax(axis=1)) for offset in offsets]

    heard = Decoder(model, setup.placement, from_logits(model, for_each_offset)).of_split(
        params, dev
    )
    each = [Transcripts.of(dev, own, setup.corpus.normalizer) for own in zip(*heard, strict=True)]
    wers = [transcripts.speaker_errors.only(choosers).wer() for transcripts in each]
    tried = ", ".join(f"{offset:g}: {wer:.1f}%" for offset, wer in zip(offsets, wers, strict=True))
    log.info("Dev WER for each offset of the blank: %s.", tried)
    best = int(np.argmin(wers))
    return offsets[best], each[best]
