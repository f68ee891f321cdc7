"""The transcripts of dev and test by the model that `init_from` names, as it came."""

import contextlib
import functools
import hashlib
import logging
from pathlib import Path

from fl_jax.caches import cache_folder, cache_path
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.evaluation.loaded_model import OnDevices
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.runs.files import read_json, read_lines, write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.training.experiment import Experiment

log = logging.getLogger(__name__)

# Raise it when a public model's transcripts change, so that no stale copy is used.
_VERSION = 3


def score_start(setup: Experiment) -> dict[str, Transcripts]:
    """By role. The run keeps them, so that it can outlive its starting model."""
    splits, folder, placement = setup.corpus.scored, setup.folder, setup.placement
    if not setup.config.init_from:
        return {}
    kept = _kept_hypotheses(folder)
    if all(placement.gather(all(len(kept.get(role, ())) == len(x) for role, x in splits.items()))):
        # Scored again, since a corpus that was prepared anew may have other references.
        rules = setup.corpus.normalizer
        return {role: Transcripts.of(split, kept[role], rules) for role, split in splits.items()}
    try:
        start = _StartingModel(setup)
        by_role = {role: start.transcripts(role, split) for role, split in splits.items()}
    except UsageError as error:  # Such as a checkpoint that has no head yet.
        log.warning("The starting model has no scores to compare this run's with. %s", error)
        return {}
    if placement.is_writer:
        for role, transcripts in by_role.items():
            transcripts.save(folder.start_hypotheses[role])
    return by_role


def _kept_hypotheses(folder: RunFolder) -> dict[str, list[str]]:
    return {
        role: [
            row["raw_hypothesis"]
            for row in read_lines(path, "hypothesis")
            if "raw_hypothesis" in row
        ]
        for role, path in folder.start_hypotheses.items()
    }


class _StartingModel:
    def __init__(self, setup: Experiment) -> None:
        self._setup, name = setup, str(setup.config.init_from)
        self._stored = setup.origin.stored or StoredModel(name)
        if self._stored.digest != setup.origin.digests.get("init_from"):
            raise UsageError(f"{name} may have changed since this run began from it.")
        self._language = setup.config.pretrained.language or setup.corpus.report["language"]
        self._content = self._stored.content().in_language(self._language, is_asked=False)

    def transcripts(self, role: str, split: Utterances) -> Transcripts:
        return Transcripts.of(split, self._hypotheses(role, split), self._setup.corpus.normalizer)

    def _hypotheses(self, role: str, split: Utterances) -> list[str]:
        """A public model takes minutes, so all runs from it share its hypotheses."""
        placement = self._setup.placement
        if self._stored.run or not self._setup.config.speed.disk_cache_gb:
            return self._on_devices.hypotheses(split)
        path, cached = self._cache_file(split), None
        with contextlib.suppress(OSError, UsageError):
            cached = read_json(path, "hypotheses")["hypotheses"]
        if (cached := placement.gather(cached)[0]) is not None:
            return cached
        log.info("Scoring the starting model on %s: %d utterances.", role, len(split))
        hypotheses = self._on_devices.hypotheses(split)
        if placement.is_writer:
            with contextlib.suppress(OSError):
                cache_folder()
                write_json(path, {"hypotheses": hypotheses})
        return hypotheses

    def _cache_file(self, split: Utterances) -> Path:
        report, places = self._setup.corpus.report, list(map(split.place, range(len(split))))
        model = (self._stored.digest, self._content.digests, self._language)
        digest = hashlib.sha256(repr((model, report["fingerprint"], places)).encode()).hexdigest()
        return cache_path() / "transcripts" / f"v{_VERSION}-{digest[:32]}.json"

    @functools.cached_property
    def _on_devices(self) -> OnDevices:
        """A run that has changed nothing yet serves as its own start, and has its cache."""
        setup, model = self._setup, self._setup.whole_model
        is_same = isinstance(model, PretrainedCtc) and not model.checkpoint.changed
        if is_same and setup.config.model.dtype == "float32" and not self._stored.run:
            return OnDevices(setup.decoder, setup.placement.replicate(setup.states.first_weights()))
        return OnDevices.of(self._content, self._stored.name, setup.placement)
