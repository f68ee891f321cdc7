"""Membership inference on a run's model: who took part, judged from the weights alone."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from fl_jax.config.parts.limits import Usable, learnable
from fl_jax.config.settings import Limits
from fl_jax.data.canaries import FEWEST_CANARIES, TOO_FEW, CanaryPairs
from fl_jax.data.partition import at_most
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.evaluation.decoding.batching import RowMapper
from fl_jax.evaluation.leakage.evidence import auc, guess_coins, separation
from fl_jax.evaluation.loaded_model import arranged
from fl_jax.evaluation.reports.attacks import is_refuted
from fl_jax.evaluation.reports.page import report
from fl_jax.evaluation.teacher import Teacher, taught
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.progress import progress_bar
from fl_jax.runs.corpora import open_corpus
from fl_jax.runs.files import read_json, write_json
from fl_jax.runs.own_files import PAGE, refuse_to_replace
from fl_jax.runs.seals import inputs_digest, seal, sealed
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.origin import first_model
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.runs.start_files import load_canaries
from fl_jax.runs.stored_run import TrainedRun
from fl_jax.speech.batch import Batch

log = logging.getLogger(__name__)

# Of a corpus. More would take long, and narrow the interval by little.
_MOST_SPEAKERS, _MOST_UTTERANCES = 500, 4
_NO_CANARIES = "the run has no canaries, and its clients may differ from others for any reason"


def attack(run: str | Path, *, export: str | Path | None = None) -> dict[str, Any]:
    """Tries to tell who took part in a run. Adds the result to the run's report, and returns it.

    A run with canaries is attacked through them, which gives a lower bound on its ε. In any other
    run, the attack tries to tell its clients from the test speakers.

    Args:
      run: A run's folder.
      export: An export of that run, to attack in place of its checkpoint.
    """
    if not (trained := StoredModel(run).run):
        raise UsageError(
            f"{run} is a saved model, and only its run knows who took part.\n"
            f"Use `fl-jax attack RUN --export {run}`."
        )
    folder, claim = trained.folder, trained.privacy()
    if folder.attack.exists() and not folder.read_attack():
        refuse_to_replace([folder.attack])
    exported = None if export is None else StoredModel(export)
    model = _exported(trained, exported) if exported else trained.model
    canaries = load_canaries(folder) if trained.recorded.canaries.speakers else None
    groups = {} if canaries else _clients_and_strangers(trained, model)
    drawn = trained.ledger.parameters
    turns = trained.round * drawn.cohort_size / drawn.population
    about = {"round": trained.round, "turns": turns}
    models = [trained.fingerprint, exported and exported.digest]
    rules = [claim["adjacency"], trained.ledger.delta]
    speech = [group.digest() for group in groups.values()]
    # The record has the settings, and the digests of the canaries and of the starting model.
    inputs = trained.fingerprint and inputs_digest(models, trained.record, about, rules, speech)
    kept = found = sealed(folder.attack, inputs, _read_result)
    if found is None:
        use_compile_cache()
        losses = SpeakerLosses(model, trained.config.limits)
        if canaries:
            found = about | _through_canaries(trained, model, losses, canaries)
        else:
            found = about | _through_clients(trained, model, losses, groups)
    try:
        if not (kept and (folder.path / PAGE).exists()):
            write_json(folder.attack, found)
            log.info("Wrote %s", report(folder.path))
            seal(folder.attack, inputs, found)  # Only now, so that it stands for the report too.
    except (OSError, UsageError) as error:
        log.warning("The report does not show this attack. %s", error)
    return found | {"claim": claim, "refuted": is_refuted(found, claim["epsilon"])}


def _read_result(path: Path) -> dict[str, Any]:
    return {key: value for key, value in read_json(path).items() if key != "format_version"}


class SpeakerLosses:
    """For any weights that fit the network of `content`."""

    def __init__(self, content: ModelSource, limits: Limits) -> None:
        model = self._model = content.for_inference()
        front_end, self._placement = model.front_end, Placement.on_first(None)
        # A loss cannot be taken in pieces, so an utterance must fit one row.
        row_seconds = model.row_lengths.longest * front_end.stride / front_end.frames_per_second
        self._limits = dataclasses.replace(limits, seconds=min(limits.seconds, row_seconds))

        def row_losses(params: PyTree, batch: Batch) -> Float[Array, "rows 1"]:
            alone = jax.tree.map(lambda x: x[:, None], batch)
            return jax.vmap(lambda row: model.loss(params, row, None)[0])(alone)[:, None]

        self._row_losses = RowMapper(row_losses, model, self._placement)

    def __call__(
        self, content: ModelSource, speech: Utterances, label: str = "utterances"
    ) -> Float[np.ndarray, " speakers"]:
        """The loss per token of each speaker who has an utterance that a run would train on."""
        front_end, targets = self._model.front_end, learnable(speech, self._model, self._limits)
        if not targets:
            raise UsageError("All of these speakers' utterances are past the run's `limits`.")
        frames = {index: int(front_end.frame_count(speech.samples[index])) for index in targets}
        params = self._placement.place(arranged(self._model, content.weights))
        read = functools.partial(speech.features, front_end)
        losses, tokens = np.zeros((2, len(speech.speakers)))
        with progress_bar(label) as show:
            each = self._row_losses(params, frames, read, targets)
            for done, (index, (loss,)) in enumerate(each, start=1):
                losses[speech.speaker_index[index]] += loss
                tokens[speech.speaker_index[index]] += len(targets[index])
                show(done, len(targets))
        if not np.isfinite(losses).all():
            raise UsageError("The model has diverged: its loss is not finite.")
        return losses[tokens > 0] / tokens[tokens > 0]


def _exported(run: TrainedRun, export: StoredModel) -> ModelSource:
    """An attack on another run's model would find nothing, and seem to clear it."""
    model, own = export.content(), run.model.weights
    # A run still has any top blocks that it cut off, and its export does not.
    if not model.weights.keys() <= own.keys() or not all(
        x.shape == own[name].shape and np.allclose(x, own[name], rtol=1e-6, atol=1e-7)
        for name, x in model.weights.items()
    ):
        raise UsageError(
            f"{export.name} does not hold the weights that {run.folder.path} has after round "
            f"{run.round}. Give the run that it was exported from, or export this one again."
        )
    return model


def _through_canaries(
    run: TrainedRun, model: ModelSource, losses: SpeakerLosses, canaries: CanaryPairs
) -> dict[str, Any]:
    """A canary's score is how far the training has lowered its loss."""
    speech = canaries.utterances(canaries.everyone)
    before = losses(first_model(run), speech, "starting model on canaries")
    scores = before - losses(model, speech, "trained model on canaries")
    adjacency = run.privacy()["adjacency"]
    guessed = guess_coins(scores.reshape(-1, 2), canaries.coins, adjacency, run.ledger.delta)
    if too_few := len(canaries.coins) < FEWEST_CANARIES:
        log.warning("%s", TOO_FEW)
    return {
        "attacked": "canaries",
        **separation(scores[canaries.joined], scores[canaries.kept_out]),
        **guessed._asdict(),
        "too_few": too_few,
    }


def _clients_and_strangers(run: TrainedRun, model: ModelSource) -> dict[str, Utterances]:
    """By their split's name."""
    corpus = open_corpus(run.config)
    if corpus.identity != run.record["corpus"] or corpus.train.speakers != run.lineage.speakers:
        raise UsageError(
            f"{corpus.folder} is no longer the corpus that {run.folder.path} trained on. Put that "
            f"back, or give its place as `data` in {run.folder.config}."
        )
    network, teacher = model.for_inference(), None
    if run.config.teacher:
        teacher = Teacher(
            run.config, corpus.report, run.record["sources"], Placement.on_first(None)
        )
        corpus = taught(corpus, run.config, network, teacher, teacher)
    usable = Usable.of(corpus.unchosen, network, run.config.limits)
    corpus = corpus.with_usable(run.config.partition, usable.kept)
    used = set(corpus.train.speakers).union(*(use.speakers or () for use in run.lineage.earlier))
    strangers = [name for name in corpus.test.speakers if name not in used]
    if not strangers:
        raise UsageError(
            f"Every test speaker of {run.folder.path} took part in its training, so there is "
            "nobody to tell them from. Train with canaries.speakers=100."
        )
    clients, others = _sample(corpus.train, corpus.train.speakers), _sample(corpus.test, strangers)
    if teacher:  # Or the kind of their texts would tell the two apart.
        others = others.with_transcripts(teacher(others), corpus.report)
    others.cache_room = clients.cache_room = corpus.train.cache_room // 2  # Two models hear each.
    return {"train": clients, "test": others}


def _through_clients(
    run: TrainedRun, model: ModelSource, losses: SpeakerLosses, named: dict[str, Utterances]
) -> dict[str, Any]:
    """A speaker's score is minus their loss (arXiv:2405.01207)."""
    before, after = (
        [-losses(x, group, f"{which} model on {name}") for name, group in named.items()]
        for which, x in (("starting", first_model(run)), ("trained", model))
    )
    return {
        "attacked": "clients",
        **separation(*after),
        "start_auc": auc(*before),
        "epsilon_lower_bound": None,
        "reason": _NO_CANARIES,
    }


def _sample(speech: Utterances, speakers: list[str]) -> Utterances:
    drawn = np.random.default_rng(0).permutation(speakers)[:_MOST_SPEAKERS]
    is_drawn = np.isin(speech.speakers, drawn)[speech.speaker_index]
    return at_most(speech.subset(is_drawn), _MOST_UTTERANCES, seed=0)
