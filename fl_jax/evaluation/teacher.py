"""Labels for clients without transcripts: what a fixed model hears in each utterance.

ε is unchanged, because a label depends only on its own audio and on a model that ε already counts:
the starting model, or a public one.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from fl_jax.config.settings import Config
from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.evaluation.kept_hypotheses import decoding_inputs, language_told, shared_between_runs
from fl_jax.evaluation.loaded_model import OnDevices
from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel
from fl_jax.runs.corpora import Corpus
from fl_jax.runs.seals import inputs_digest
from fl_jax.runs.sources.public_model import PublicModel
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.speech.features.front_end import SAMPLE_RATE

log = logging.getLogger(__name__)

Labeller = Callable[[Utterances], list[str]]

_WORDS_PER_SECOND = 3


@dataclasses.dataclass(frozen=True)
class Teacher:
    """A `Labeller`: the model that `config.teacher` names.

    Attributes:
      report: The corpus's.
      digests: Of the models that the run began with, by their keys.
      start: What `init_from` names, if it is open already.
    """

    config: Config
    report: dict[str, Any]
    digests: dict[str, str | None]
    placement: Placement
    start: StoredModel | None = None

    def __call__(self, speech: Utterances) -> list[str]:
        config, stored = self.config, self._stored
        language = config.pretrained.language or self.report["language"]
        content = stored.content().in_language(language, is_asked=False)
        if isinstance(content, PublicModel):
            content = dataclasses.replace(content, dtype=config.model.dtype)

        def labels() -> list[str]:
            log.info("The teacher labels %d utterances.", len(speech))
            placed = OnDevices.of(content, stored.name, self.placement, is_private=True)
            return placed.hypotheses(speech, label="labels")

        inputs = decoding_inputs(stored, speech, language_told(content, language, is_asked=False))
        if not (inputs and config.speed.disk_cache_gb):
            return labels()
        inputs = inputs_digest(inputs, "labels", config.model.dtype)
        return shared_between_runs(inputs, labels, self.placement)

    @functools.cached_property
    def _stored(self) -> StoredModel:
        key = "init_from" if self.config.is_self_taught else "teacher"
        name = self.config.setting(key)
        stored = self.start if self.start and self.config.is_self_taught else StoredModel(name)
        if stored.digest != self.digests.get(key):
            raise UsageError(f"The teacher {name} has changed since this run began. Put it back.")
        return stored


def stand_in(report: dict[str, Any]) -> Labeller:
    """For a trial that trains nothing: about as many words as a teacher would hear."""

    def labels(speech: Utterances) -> list[str]:
        words = np.ceil(speech.samples * _WORDS_PER_SECOND / SAMPLE_RATE).astype(int)
        return [f"{report['alphabet'][0]} " * count for count in words.tolist()]

    return labels


def taught(
    corpus: Corpus, config: Config, model: SpeechModel, of_clients: Labeller, of_public: Labeller
) -> Corpus:
    """With labels in place of the transcripts, which sway not even the choice of utterances."""
    most = min(config.limits.seconds, model.most_seconds) * SAMPLE_RATE

    def labelled(speech: Utterances, labeller: Labeller) -> Utterances:
        labels, is_short = np.full(len(speech), "", object), speech.samples <= most
        if is_short.any():
            labels[is_short] = labeller(speech.subset(is_short))
        return speech.with_transcripts(labels.tolist(), corpus.report)

    corpus = corpus.with_usable(config.partition, corpus.unchosen.samples <= most)
    train = labelled(corpus.train, of_clients)
    public = None
    if corpus.public:
        public = train if config.mode == "central" else labelled(corpus.public, of_public)
    return dataclasses.replace(corpus, train=train, unchosen=train, public=public)
