"""A model on the devices, ready to transcribe."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from fl_jax.errors import UsageError, users_mistake
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.scoring.batching import RowMapper
from fl_jax.scoring.decoding import Decoder
from fl_jax.sources.model_source import ModelSource
from fl_jax.sources.stored_model import StoredModel
from fl_jax.speech.batch import Batch
from fl_jax.speech.front_end import SAMPLE_RATE
from fl_jax.trees.layers import from_named_leaves

Clip = TypeVar("Clip")

_CLIPS_AT_ONCE = 256
_SAMPLES_AT_ONCE = 600 * SAMPLE_RATE


def load_model(model: str | Path) -> "LoadedModel":
    """Opens a run, an export, a folder that transformers saved, or hf:ORG/NAME[@REVISION].

    Raises:
      UsageError: There is no such model, or it is of a kind that is not supported.
    """
    return LoadedModel(StoredModel(model).content(), str(model))


class LoadedModel:
    """A clip is a float array of mono audio at 16 kHz, with full scale at ±1."""

    def __init__(self, content: ModelSource, name: str, language: str | None = None) -> None:
        """Whisper is told the `language`, unless it was tuned here for one."""
        self._placement = Placement.on_first(None)
        use_compile_cache()
        with users_mistake(f"{name}: "):
            model = content.for_inference(language)
        params = model.for_round(from_named_leaves(model.weight_shapes, content.weights))
        self._model, self._params = model, self._placement.replicate(params)
        self._decoder = Decoder(model, self._placement)

    def transcribe(self, clips: Iterable[ArrayLike]) -> list[str]:
        """One transcript for each clip, of any length."""
        return [text for batch in in_batches(clips, np.size) for text in self._transcribe(batch)]

    def logits(self, clip: ArrayLike) -> Float[np.ndarray, "frames tokens"]:
        """A CTC model's scores for each token in each frame of its output, before the softmax."""
        features = self._features(clip)
        params = self._placement.local_copy(self._params)
        ((_, rows),) = self._logits(params, {0: len(features)}, lambda _: {0: features})
        flagged = np.concatenate([row.output for row in rows])
        return flagged[flagged[:, -1] > 0, :-1]

    def _transcribe(self, clips: list[ArrayLike]) -> list[str]:
        features = dict(enumerate(map(self._features, clips)))
        return self._decoder(self._params, [len(x) for x in features.values()], lambda _: features)

    @functools.cached_property
    def _logits(self) -> RowMapper:
        model = self._model
        if not isinstance(model, CtcTraining):
            raise UsageError("Only a CTC model has logits for each frame. Use `transcribe`.")

        def flagged(params: PyTree, batch: Batch) -> Array:
            """The last channel is 1 in each real frame."""
            parts = [model.logits(params, batch), model.real(batch)[..., None]]
            return jnp.concatenate(parts, axis=-1, dtype=jnp.float32)

        return RowMapper(flagged, self._model, self._placement)

    def _features(self, clip: ArrayLike) -> np.ndarray:
        audio = np.asarray(clip)
        if audio.ndim != 1 or not jnp.issubdtype(audio.dtype, jnp.floating):
            raise UsageError(
                f"A clip is one row of floats, and this is {audio.dtype} of shape {audio.shape}. "
                "`transcribe` takes a list of clips, and `logits` one clip."
            )
        if not np.isfinite(audio).all():
            raise UsageError("A clip has samples that are NaN or infinite.")
        return self._model.front_end(audio.astype(np.float32))


def decoder_of(model: LoadedModel) -> tuple[Decoder, PyTree]:
    return model._decoder, model._params


def in_batches(clips: Iterable[Clip], samples: Callable[[Clip], int]) -> Iterator[list[Clip]]:
    """Enough at a time to fill the devices, and so few that memory stays flat."""
    batch, held = [], 0
    for clip in clips:
        batch.append(clip)
        held += samples(clip)
        if len(batch) == _CLIPS_AT_ONCE or held >= _SAMPLES_AT_ONCE:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
