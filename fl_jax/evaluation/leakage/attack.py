"""Membership inference on a run's model: who took part, judged from the weights alone."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.config.parts.limits import Usable
from fl_jax.data.canaries import FEWEST_CANARIES, TOO_FEW
from fl_jax.data.partition import at_most
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.evaluation.leakage import roc
from fl_jax.evaluation.leakage.guessing import guess_coins
from fl_jax.evaluation.leakage.losses import SpeakerLosses
from fl_jax.evaluation.reports.attacks import is_refuted
from fl_jax.evaluation.reports.page import report
from fl_jax.execution.placement import Placement
from fl_jax.privacy.accounting.statement import FALSE_POSITIVE_RATE
from fl_jax.runs.corpora import open_corpus
from fl_jax.runs.files import write_json
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.origin import first_model
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.runs.stored.draws import load_canaries
from fl_jax.runs.stored.ownership import refuse_to_replace
from fl_jax.runs.trained_run import TrainedRun

log = logging.getLogger(__name__)

_CONFIDENCE = 0.95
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
    model = trained.model if export is None else _exported(trained, export)
    losses = SpeakerLosses(model, trained.config.limits, Placement.on_first(None))
    through = _through_canaries if trained.recorded.canaries.speakers else _through_clients
    drawn = trained.ledger.parameters
    turns = trained.round * drawn.cohort_size / drawn.population
    found = {"round": trained.round, "turns": turns} | through(trained, model, losses)
    try:
        write_json(folder.attack, found)
        log.info("Wrote %s", report(folder.path))
    except (OSError, UsageError) as error:
        log.warning("The report does not show this attack. %s", error)
    return found | {"claim": claim, "refuted": is_refuted(found, claim["epsilon"])}


def _exported(run: TrainedRun, export: str | Path) -> ModelSource:
    """An attack on another run's model would find nothing, and seem to clear it."""
    model, own = StoredModel(export).content(), run.model.weights
    # A run still has any top blocks that it cut off, and its export does not.
    if not model.weights.keys() <= own.keys() or not all(
        x.shape == own[name].shape and np.allclose(x, own[name], rtol=1e-6, atol=1e-7)
        for name, x in model.weights.items()
    ):
        raise UsageError(
            f"{export} does not hold the weights that {run.folder.path} has after round "
            f"{run.round}. Give the run that it was exported from, or export this one again."
        )
    return model


def _through_canaries(run: TrainedRun, model: ModelSource, losses: SpeakerLosses) -> dict[str, Any]:
    """A canary's score is how far the training has lowered its loss."""
    canaries = load_canaries(run.folder)
    speech = canaries.utterances(canaries.everyone)
    before = losses(first_model(run), speech, "starting model on canaries")
    scores = before - losses(model, speech, "trained model on canaries")
    guessed = guess_coins(
        scores.reshape(-1, 2),
        canaries.coins,
        adjacency=run.privacy()["adjacency"],
        delta=run.ledger.delta,
        confidence=_CONFIDENCE,
    )
    if too_few := len(canaries.coins) < FEWEST_CANARIES:
        log.warning("%s", TOO_FEW)
    return {
        "attacked": "canaries",
        **_separation(scores[canaries.joined], scores[canaries.kept_out]),
        **guessed._asdict(),
        "too_few": too_few,
    }


def _through_clients(run: TrainedRun, model: ModelSource, losses: SpeakerLosses) -> dict[str, Any]:
    """A speaker's score is minus their loss (arXiv:2405.01207)."""
    corpus = open_corpus(run.config)
    if corpus.identity != run.record["corpus"] or corpus.train.speakers != run.lineage.speakers:
        raise UsageError(
            f"{corpus.folder} is no longer the corpus that {run.folder.path} trained on. Put that "
            f"back, or give its place as `data` in {run.folder.config}."
        )
    usable = Usable.of(corpus.unchosen, model.for_inference(), run.config.limits)
    corpus = corpus.with_usable(run.config.partition, usable.kept)
    used = set(corpus.train.speakers).union(*(use.speakers or () for use in run.lineage.earlier))
    strangers = [name for name in corpus.test.speakers if name not in used]
    if not strangers:
        raise UsageError(
            f"Every test speaker of {run.folder.path} took part in its training, so there is "
            "nobody to tell them from. Train with canaries.speakers=100."
        )
    groups = _sample(corpus.train, corpus.train.speakers), _sample(corpus.test, strangers)
    named = dict(zip(("train", "test"), groups, strict=True))
    before, after = (
        [-losses(x, group, f"{which} model on {name}") for name, group in named.items()]
        for which, x in (("starting", first_model(run)), ("trained", model))
    )
    return {
        "attacked": "clients",
        **_separation(*after),
        "start_auc": roc.auc(*before),
        "epsilon_lower_bound": None,
        "reason": _NO_CANARIES,
    }


def _sample(speech: Utterances, speakers: list[str]) -> Utterances:
    drawn = np.random.default_rng(0).permutation(speakers)[:_MOST_SPEAKERS]
    is_drawn = np.isin(speech.speakers, drawn)[speech.speaker_index]
    return at_most(speech.subset(is_drawn), _MOST_UTTERANCES, seed=0)


def _separation(members: roc.Scores, others: roc.Scores) -> dict[str, Any]:
    auc, curve = roc.auc(members, others), roc.curve(members, others)
    fpr, tpr = curve.best_within(FALSE_POSITIVE_RATE)
    return {
        "members": len(members),
        "non_members": len(others),
        "auc": auc,
        "interval": roc.auc_interval(auc, len(members), len(others), _CONFIDENCE),
        "confidence": _CONFIDENCE,
        "tpr": tpr,
        "fpr": fpr,
        "roc": {"fpr": curve.fpr.tolist(), "tpr": curve.tpr.tolist()},
    }
