"""Scores a run's final model, beside its start, and writes summary.json."""

import dataclasses
import functools
import logging
from typing import Any

from jaxtyping import PyTree

from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.federated.server import ServerState
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.runs.files import write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger import accounts
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.stored.logs import speed_summary
from fl_jax.speech.scores.speaker_errors import change_text, is_clearly_worse, paired
from fl_jax.training.assumptions import unwritable_characters
from fl_jax.training.blank_offset import choose_blank_offset
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)


def summarise(
    setup: Experiment,
    folder: RunFolder,
    state: ServerState,
    ledger: Ledger,
    start: dict[str, Transcripts],
) -> dict[str, Any]:
    """`start` has the starting model's transcripts, by role."""
    corpus, is_writer = setup.corpus, setup.placement.is_writer
    summary = {
        "out": str(folder.path),
        "rounds": setup.config.rounds,
        "synthetic": corpus.report["synthetic"],
        "parameters": parameter_count(setup.whole_model),
        "trained_parameters": trained_count(setup.model),
        "population": len(setup.train.speakers),
    }
    if unwritable := unwritable_characters(setup):
        summary["unwritable_characters"] = unwritable
    if not setup.usable.kept.all():
        summary["left_out"] = setup.usable.summary()
    heard: dict[str, Transcripts | None] = {}
    offset = 0.0
    if setup.config.pretrained.blank_offsets:
        offset, heard["dev"] = choose_blank_offset(setup, state.params)
        summary["blank_offset"] = offset
        if is_writer:
            write_json(folder.decoding, {"round": int(state.round), "blank_offset": offset})
    lowered = functools.partial(_with_blank_lowered, setup, offset)
    for role, utterances in corpus.scored.items():
        is_heard = not setup.own_weights(utterances, state)
        transcripts = (is_heard and heard.get(role)) or setup.transcripts(
            utterances, state, lowered
        )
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


def _with_blank_lowered(setup: Experiment, offset: float, params: PyTree) -> PyTree:
    """Checkpoints keep the weights as they were trained, so that the run can go on from them."""
    if not offset:
        return params
    assert isinstance(setup.model, PretrainedCtc)
    placement = setup.placement
    lowered = setup.model.blank_lowered(placement.local_copy(placement.replicate(params)), offset)
    return {**params, **placement.replicate(lowered)}
