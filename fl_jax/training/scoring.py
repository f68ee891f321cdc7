"""Scores a run's model: as it came, on dev as it trains, and at the end for summary.json."""

import contextlib
import dataclasses
import functools
import logging
from typing import Any

import numpy as np
from jaxtyping import PyTree

from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.errors import CorpusError
from fl_jax.errors import UsageError
from fl_jax.evaluation.decoding.decoder import Decoder, from_logits
from fl_jax.evaluation.kept_hypotheses import (
    decoding_inputs,
    language_told,
    raw_hypotheses,
    shared_between_runs,
)
from fl_jax.evaluation.loaded_model import OnDevices
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.federated.server import ServerState
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.runs.files import write_json
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.sources.origin import offset_choosers
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.speech.scores.speaker_errors import change_text, is_clearly_worse, paired
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)


def dev_scores(setup: Experiment, dev: Utterances, state: ServerState) -> dict[str, Any]:
    scores = _transcripts(setup, dev, state).scores()
    data = setup.corpus.scored_data(setup.config, str(setup.config.splits.dev))
    scores["data"] = str(data)
    return {f"dev_{key}": scores[key] for key in ("wer", "cer", "data", "normalizer")}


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
    inputs = _decoding_inputs(setup, state) if is_writer else {}
    for role, utterances in corpus.scored.items():
        transcripts = decoded.get(role)
        if not transcripts or _with_own_layers(setup, utterances, state):
            transcripts = _transcripts(setup, utterances, state, offset)
        data = corpus.scored_data(setup.config, getattr(setup.config.splits, role))
        summary[role] = transcripts.scores() | dataclasses.asdict(data)
        if is_writer:
            transcripts.save(folder.hypotheses / f"{data.split}.jsonl", inputs.get(role))
        if role in start:
            change = paired(start[role].speaker_errors, transcripts.speaker_errors)
            summary.setdefault("start", {})[role] = start[role].scores() | {"change": change}
            if role == "dev" and is_clearly_worse(change):
                log.warning("This run made the model worse: dev WER went %s.", change_text(change))
    summary["privacy"] = ledger.summary(setup.config.extrapolate)
    if not is_writer:
        return summary
    return write_json(folder.summary, summary | {"speed": folder.speed_summary()})


def _decoding_inputs(setup: Experiment, state: ServerState) -> dict[str, str | None]:
    """By role, as later commands will find them, if the run's checkpoint holds this state."""
    with contextlib.suppress(UsageError, CorpusError):
        stored = StoredModel(setup.folder.path)
        if stored.run and stored.run.round == int(state.round):
            return {role: decoding_inputs(stored, x) for role, x in setup.corpus.scored.items()}
    return {}


def _transcripts(
    setup: Experiment, utterances: Utterances, state: ServerState, blank_offset: float = 0
) -> Transcripts:
    model, placement = setup.model, setup.placement

    def lowered(params: PyTree) -> PyTree:
        """Checkpoints keep the weights as they were trained, so that the run can go on."""
        if not blank_offset:
            return params
        assert isinstance(model, PretrainedCtc)
        local = placement.local_copy(placement.place(params))
        return {**params, **placement.place(model.blank_lowered(local, blank_offset))}

    def weights_of(client: int) -> PyTree:
        return lowered(setup.algorithm.params_of(state, client))

    clients = _with_own_layers(setup, utterances, state)
    own = {speaker: functools.partial(weights_of, client) for speaker, client in clients.items()}
    hypotheses = setup.decoder.of_split(lowered(state.params), utterances, own)
    return Transcripts.of(utterances, hypotheses, setup.corpus.normalizer)


def _with_own_layers(setup: Experiment, split: Utterances, state: ServerState) -> dict[str, int]:
    """Those of its speakers who have trained local layers, with their numbers as clients."""
    if not (setup.config.local and setup.ledger.speakers_are_clients and state.clients):
        return {}
    scored, clients = set(split.speakers), enumerate(setup.corpus.train.speakers)
    return {name: client for client, name in clients if name in scored and client in state.clients}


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


def score_start(setup: Experiment) -> dict[str, Transcripts]:
    """By role, the transcripts of `init_from`. The run keeps them, so that it can outlive that."""
    splits, folder, placement = setup.corpus.scored, setup.folder, setup.placement
    if not setup.config.init_from:
        return {}
    hypotheses = {role: raw_hypotheses(folder.start_hypotheses[role]) for role in splits}
    is_kept = all(placement.gather(all(len(hypotheses[x]) == len(splits[x]) for x in splits)))
    if not is_kept:
        try:
            decoded = _decoded(setup)
        except UsageError as error:  # Such as a checkpoint that has no head yet.
            log.warning("The starting model has no scores to compare this run's with. %s", error)
            return {}
        hypotheses = {role: own for role, (own, _) in decoded.items()}
    # Kept ones are scored again, since a corpus that was prepared anew may have other references.
    rules = setup.corpus.normalizer
    by_role = {role: Transcripts.of(x, hypotheses[role], rules) for role, x in splits.items()}
    if placement.is_writer and not is_kept:
        for role, transcripts in by_role.items():
            transcripts.save(folder.start_hypotheses[role], decoded[role][1])
    return by_role


def _decoded(setup: Experiment) -> dict[str, tuple[list[str], str | None]]:
    """By role, the hypotheses and, unless the model is a run's, the inputs of their decoding."""
    config, corpus, placement = setup.config, setup.corpus, setup.placement
    stored = setup.origin.stored or StoredModel(str(config.init_from))
    if stored.digest != setup.origin.digests.get("init_from"):
        raise UsageError(f"{config.init_from} may have changed since this run began from it.")
    language = config.pretrained.language or corpus.report["language"]
    content = stored.content().in_language(language, is_asked=False)

    @functools.cache
    def on_devices() -> OnDevices:
        """A run that has changed nothing yet serves as its own start, and has its cache."""
        model = setup.whole_model
        is_same = isinstance(model, PretrainedCtc) and not model.checkpoint.changed
        if is_same and config.model.dtype == "float32" and not stored.run:
            return OnDevices(setup.decoder, placement.place(setup.states.first_weights()))
        return OnDevices.of(content, stored.name, placement)

    def hypotheses(role: str, split: Utterances) -> tuple[list[str], str | None]:
        def decode() -> list[str]:
            log.info("Scoring the starting model on %s: %d utterances.", role, len(split))
            return on_devices().hypotheses(split, label=f"starting model on {role}")

        if stored.run:
            return decode(), None
        inputs = decoding_inputs(stored, split, language_told(content, language, is_asked=False))
        if not config.speed.disk_cache_gb:
            return decode(), inputs
        return shared_between_runs(inputs, decode, placement), inputs

    return {role: hypotheses(role, split) for role, split in corpus.scored.items()}
