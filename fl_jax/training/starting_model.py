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
    hypotheses = {role: _kept(folder.start_hypotheses[role]) for role in splits}
    is_kept = all(placement.gather(all(len(hypotheses[x]) == len(splits[x]) for x in splits)))
    if not is_kept:
        try:
            hypotheses = _decoded(setup)
        except UsageError as error:  # Such as a checkpoint that has no head yet.
            log.warning("The starting model has no scores to compare this run's with. %s", error)
            return {}
    # Kept ones are scored again, since a corpus that was prepared anew may have other references.
    rules = setup.corpus.normalizer
    by_role = {role: Transcripts.of(x, hypotheses[role], rules) for role, x in splits.items()}
    if placement.is_writer and not is_kept:
        for role, transcripts in by_role.items():
            transcripts.save(folder.start_hypotheses[role])
    return by_role


def _kept(path: Path) -> list[str]:
    return [x["raw_hypothesis"] for x in read_lines(path, "hypothesis") if "raw_hypothesis" in x]


def _decoded(setup: Experiment) -> dict[str, list[str]]:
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
            return OnDevices(setup.decoder, placement.replicate(setup.states.first_weights()))
        return OnDevices.of(content, stored.name, placement)

    def hypotheses(role: str, split: Utterances) -> list[str]:
        """A public model takes minutes, so all runs from it share its hypotheses."""
        if stored.run or not config.speed.disk_cache_gb:
            return on_devices().hypotheses(split)
        model = (stored.digest, content.digests, language)
        path, found = _cache_file(model, corpus.report["fingerprint"], split), None
        with contextlib.suppress(OSError, UsageError):
            found = read_json(path, "hypotheses")["hypotheses"]
        if (found := placement.gather(found)[0]) is None:
            log.info("Scoring the starting model on %s: %d utterances.", role, len(split))
            found = on_devices().hypotheses(split)
            if placement.is_writer:
                with contextlib.suppress(OSError):
                    cache_folder()
                    write_json(path, {"hypotheses": found})
        return found

    return {role: hypotheses(role, split) for role, split in corpus.scored.items()}


def _cache_file(model: object, fingerprint: str, split: Utterances) -> Path:
    places = list(map(split.place, range(len(split))))
    digest = hashlib.sha256(repr((model, fingerprint, places)).encode()).hexdigest()
    return cache_path() / "transcripts" / f"v{_VERSION}-{digest[:32]}.json"
