"""The seam between a stored model and all that uses one."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import PyTree

from fl_jax.config.settings import Config
from fl_jax.models.speech_model import SpeechModel
from fl_jax.runs.corpora import Corpus
from fl_jax.runs.folder import RunFolder

Weights = Mapping[str, np.ndarray]


class ExportFiles(NamedTuple):
    """The contents of config.json, the tokenizer's and other small files, and the weights.

    Attributes:
      base_sha256: For an adapter, that of the model which it fits.
    """

    config: dict[str, Any]
    files: dict[str, bytes]
    weights: Weights
    base_sha256: str | None = None


class ModelSource(Protocol):
    """A model with its tokenizer and weights: `OwnModel` or `PublicModel`."""

    @property
    def is_pretrained(self) -> bool:
        """It goes back to a public model, whose frozen weights a run need not store."""

    @property
    def weights(self) -> Weights: ...

    @property
    def digests(self) -> dict[str, str]:
        """Of any files that it has read beside those of `init_from`, by the key that chose them."""

    def prepared(self, config: Config, corpus: Corpus) -> "ModelSource":
        """As a new run with these settings begins: with its head, tokenizer and adapters."""

    def for_training(self, config: Config) -> SpeechModel: ...

    def first_weights(self, model: SpeechModel, config: Config) -> PyTree: ...

    def save(self, folder: RunFolder) -> dict[str, Any]:
        """Writes what the run needs to open it again. Returns what run.json should say of it."""

    def with_trained(self, weights: Weights) -> "ModelSource":
        """With a checkpoint's weights, and any adapters merged."""

    def in_language(self, language: str, *, is_asked: bool) -> "ModelSource":
        """Told the language, if it knows several. A tuned one heeds only a user who asked."""

    def for_inference(self) -> SpeechModel: ...

    def for_export(self) -> ExportFiles: ...

    def as_adapter(self) -> ExportFiles:
        """In PEFT's form: only what a run has changed in the public model."""

    def ancestor(self) -> dict[str, Any]:
        """For a model card: the `name` of the first model behind it, and what identifies that."""
