"""A user's own recogniser in place of ours."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.errors import UsageError
from fl_jax.models.ctc_model import SpeechTask
from fl_jax.speech.augment import SpecAugment, visible_features
from fl_jax.speech.batch import STRIDE, Batch, Timeline
from fl_jax.speech.draws import Seeds


class CustomTask(SpeechTask):
    """For a module called as `model(features, frames, key)`, with one utterance in each row."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module], augment: SpecAugment) -> None:
        super().__init__(build)
        self._augment = augment

    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> tuple[Array, Timeline]:
        timeline = Timeline.of(batch)
        seeds = None if key is None else Seeds.of(jax.random.fold_in(key, 0), timeline)
        features = visible_features(batch.features, timeline, self._augment, seeds)
        features = features.reshape(batch.features.shape).astype(jnp.float32)
        logits = nnx.merge(self._graph, params)(features, batch.frames[:, 0], key)
        if logits.shape[:-1] != timeline.real.shape:
            raise UsageError(
                f"The model turned features {features.shape} into logits {logits.shape}. It must "
                f"give one vector for every {STRIDE} frames."
            )
        return logits, timeline
