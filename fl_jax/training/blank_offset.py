"""Chooses on dev how much to take from the blank's logit.

Training on hard speech teaches a CTC model that the blank is the safe guess, so it drops letters
and spaces. One number puts that right.
"""

import functools
import logging

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.transcripts.text import spell
from fl_jax.models.ctc_model import PADDING, CtcTraining
from fl_jax.scoring.batching import RowMapper
from fl_jax.scoring.transcripts import Transcripts
from fl_jax.sources.earlier_speakers import offset_choosers
from fl_jax.speech.batch import Batch
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)


def choose_blank_offset(setup: Experiment, params: PyTree) -> float:
    """The one of `pretrained.blank_offsets` with the lowest WER, and among equals the first."""
    offsets = setup.config.pretrained.blank_offsets
    if len(offsets) < 2:
        return offsets[0] if offsets else 0
    dev = setup.corpus.dev
    choosers = offset_choosers(setup.config, setup.corpus, setup.origin.lineage.earlier)
    if not (dev and choosers):
        log.warning(
            "The blank's offset stays at %g: dev has no speaker who is known to be apart from the "
            "training speakers, so a choice on it could reveal them.",
            offsets[0],
        )
        return offsets[0]
    speech = dev.subset(np.flatnonzero(np.isin(dev.speakers, choosers)[dev.speaker_index]))
    each = _hypotheses(setup, params, speech, offsets)
    wers = [Transcripts.beside(speech, own).scores()["wer"] for own in each]
    tried = ", ".join(f"{offset:g}: {wer:.1f}%" for offset, wer in zip(offsets, wers, strict=True))
    log.info("Dev WER for each offset of the blank: %s.", tried)
    return offsets[int(np.argmin(wers))]


def _hypotheses(
    setup: Experiment, params: PyTree, speech: Utterances, offsets: list[float]
) -> list[list[str]]:
    """For each offset, from one pass of the model."""
    model, placement, report = setup.model, setup.placement, setup.corpus.report
    assert isinstance(model, CtcTraining)

    def best_by_offset(params: PyTree, batch: Batch) -> Int[Array, "rows positions offsets"]:
        logits, blank = model.logits(params, batch), model.tokenizer.blank
        best = [logits.at[..., blank].add(-offset).argmax(axis=-1) for offset in offsets]
        return jnp.where(model.real(batch)[..., None], jnp.stack(best, axis=-1), PADDING)

    frames = model.front_end.frame_count(speech.samples)
    own = {i: int(frames[i]) for i in placement.own_share(range(len(speech)))}
    read = functools.partial(speech.features, model.front_end)
    heard = []
    for index, rows in RowMapper(best_by_offset, model, placement)(
        placement.local_copy(params), own, read
    ):
        texts = map(model.transcript, np.concatenate([row.output for row in rows]).T)
        heard.append([index, *(spell(x, report["alphabet"], report["language"]) for x in texts)])
    of_all = sorted(row for share in placement.gather(heard) for row in share)
    return [list(column) for column in zip(*of_all, strict=True)][1:]
