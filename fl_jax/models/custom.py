"""A user's own recogniser in place of ours."""

import copy
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fl_jax.errors import UsageError
from fl_jax.models.ctc_model import CtcModel
from fl_jax.models.padding_probe import depends_on_padding
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import parameter_count
from fl_jax.speech.augment import SpecAugment, visible_features
from fl_jax.speech.batch import Batch
from fl_jax.speech.draws import Seeds
from fl_jax.speech.features.log_mel import LogMel
from fl_jax.speech.tokenizer import Tokenizer

_STRIDE = 3


class CustomModel(CtcModel):
    """For a module made by `make(tokens, rngs)` and called as `module(features, frames, key)`."""

    packs_rows = False

    def __init__(
        self,
        make: Callable[[int, nnx.Rngs], nnx.Module],
        augment: SpecAugment,
        tokenizer: Tokenizer,
        attention_length: float,
        selection: Selection | None = None,
    ) -> None:
        build = functools.partial(make, tokenizer.size)
        super().__init__(build, LogMel(_STRIDE), tokenizer, selection)
        self._augment, self.attention_length = augment, attention_length

    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        timeline = self.timeline(batch)
        seeds = None if key is None else Seeds.of(jax.random.fold_in(key, 0), timeline)
        features = visible_features(batch.features, timeline, self._augment, seeds)
        features = features.reshape(batch.features.shape).astype(jnp.float32)
        if key is not None:  # A step's micro-batches share a key, and must not share their masks.
            key = jax.random.fold_in(key, 1 + batch.numbers[0, 0])
        logits = nnx.merge(self._graph, params)(features, batch.frames[:, 0], key)
        if logits.shape[:-1] != timeline.real.shape:
            raise UsageError(
                f"The model turned features {features.shape} into logits {logits.shape}. It must "
                f"give one vector for every {_STRIDE} frames."
            )
        return logits

    def step_operations(self, rows: int, positions: int) -> float:
        return 6 * parameter_count(self) * rows * positions

    def require_independence_of_padding(self) -> None:
        unmasked = copy.copy(self)  # SpecAugment's masks would only blur the comparison.
        unmasked._augment = SpecAugment(frequency_masks=0, time_masks=0)
        if depends_on_padding(unmasked):
            raise UsageError(
                "The logits of model.custom change with the padding around an utterance. Its "
                "updates would then follow the batches' shapes, and we state no ε that rests on "
                "those.\nUse its `lengths` "
                "argument to mask attention, convolutions and statistics, or train without noise."
            )
