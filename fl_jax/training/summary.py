"""Scores a run's final model, beside its start, and writes summary.json."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np
from jaxtyping import PyTree

from fl_jax.evaluation.decoding.decoder import Decoder, from_logits
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.federated.server import ServerState
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.runs.files import write_json
from fl_jax.runs.ledger import accounts
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.sources.earlier_speakers import offset_choosers
from fl_jax.runs.stored.logs import speed_summary
from fl_jax.speech.scores.speaker_errors import change_text, is_clearly_worse, paired
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)


def summarise(
    setup: Experiment, state: ServerState, ledger: Ledger, start: dict[str, Transcripts]
) -> dict[str, Any]:
    """`start` has the starting model's transcripts, by role."""
    corpus, folder, is_writer = setup.corpus, setup.folder, setup.placement.is_writer
    summary = {
        "out": str(folder.path),
        "rounds": setup.config.rounds,
        "synthetic": corpus.report["synthetic"],
        "parameters": parameter_count(setup.whole_model),
        "trained_parameters": trained_count(setup.model),
        "population": len(setup.speech.train.speakers),
    }
    if unwritable := setup.unwritable_characters:
        summary["unwritable_characters"] = unwritable
    if not setup.speech.usable.kept.all():
        summary["left_out"] = setup.speech.usable.summary()
    decoded: dict[str, Transcripts | None] = {}
    offset = 0.0
    if setup.config.pretrained.blank_offsets:
        offset, decoded["dev"] = _choose_blank_offset(setup, state.params)
        summary["blank_offset"] = offset
        if is_writer:
            write_json(folder.decoding, {"round": int(state.round), "blank_offset": offset})
    lowered = functools.partial(_with_blank_lowered, setup, offset)
    for role, utterances in corpus.scored.items():
        transcripts = decoded.get(role)
        if not transcripts or setup.own_weights(utterances, state):
            transcripts = setup.transcripts(utterances, state, lowered)
        data = corpus.scored_data(setup.config, getattr(setup.config.splits, role))
        summary[role] = transcripts.scores() | dataclasses.asdict(data)
        if is_writer:
            transcripts.save(folder.hypotheses / f"{data.split}.jsonl")
        if role in start:
            change = paired(start[role].speaker_errors, transcripts.speaker_errors)
            summary.setdefault("start", {})[role] = start[role].scores() | {"change": change}
            if role == "dev" and is_clearly_worse(change):
                log.warning("This run made the model worse: dev WER went %s.", change_text(change))
    summary["privacy"] = accounts.privacy_summary(ledger, setup.config.extrapolate)
    if not is_writer:
        return summary
    return write_json(folder.summary, summary | {"speed": speed_summary(folder)})


def _choose_blank_offset(setup: Experiment, params: PyTree) -> tuple[float, Transcripts | None]:
    """The one of `pretrained.blank_offsets` with the lowest WER, and among equals the first.

    Training on hard speech teaches a CTC model that the blank is the safe guess, so it drops
    letters and spaces. One number, taken from the blank's logit, puts that right.

    Beside it are the model's transcripts of dev, if dev was decoded for the choice.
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

    decoder = Decoder(model, setup.placement, from_logits(model, for_each_offset))
    by_offset = zip(*decoder.of_split(params, dev), strict=True)
    each = [Transcripts.of(dev, own, setup.corpus.normalizer) for own in by_offset]
    wers = [transcripts.speaker_errors.only(choosers).wer() for transcripts in each]
    tried = ", ".join(f"{offset:g}: {wer:.1f}%" for offset, wer in zip(offsets, wers, strict=True))
    log.info("Dev WER for each offset of the blank: %s.", tried)
    best = int(np.argmin(wers))
    return offsets[best], each[best]


def _with_blank_lowered(setup: Experiment, offset: float, params: PyTree) -> PyTree:
    """Checkpoints keep the weights as they were trained, so that the run can go on from them."""
    if not offset:
        return params
    model, placement = setup.model, setup.placement
    assert isinstance(model, PretrainedCtc)
    lowered = model.blank_lowered(placement.local_copy(placement.replicate(params)), offset)
    return {**params, **placement.replicate(lowered)}
