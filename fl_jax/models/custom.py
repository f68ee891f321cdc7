"""A user's own recogniser in place of ours."""

import copy
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fl_jax.errors import UsageError
from fl_jax.models.ctc_model import CtcModel
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import parameter_count
from fl_jax.speech.augment import SpecAugment, visible_features
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.draws import Seeds
from fl_jax.speech.features.log_mel import LogMel
from fl_jax.speech.tokenizer import Tokenizer

_STRIDE = 3

# For the probe that shows a model the same utterances with less and with more padding.
_POSITIONS = (24, 9)
_SHAPES = (Shape(rows=2, positions=24, slots=1, labels=1), Shape(5, 67, 1, 1))
_KEYS = 32
_STANDARD_ERRORS = 7


class CustomModel(CtcModel):
    """For a module made by `make(tokens, rngs)` and called as `module(features, frames, key)`."""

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
        if _depends_on_padding(unmasked):
            raise UsageError(
                "The logits of model.custom change with the padding around an utterance. Its "
                "updates would then follow the batches' shapes, and we state no ε that rests on "
                "those.\nUse its `lengths` argument to mask attention, convolutions and "
                "statistics, or train without noise."
            )


def _depends_on_padding(model: CtcModel) -> bool:
    """Whether more rows and longer ones change the logits. A probe can miss a dependence."""
    params = _perturbed(model.init(jax.random.key(0)))
    with jax.default_matmul_precision("highest"):
        (plain, trained), (padded_plain, padded_trained) = (
            _real_logits(model, params, shape) for shape in _SHAPES
        )
    rounding = max(1e-3, 4 * float(jnp.finfo(plain.dtype).eps)) * float(jnp.abs(plain).max())
    if jnp.abs(plain - padded_plain).max() > rounding:
        return True
    # Dropout draws other masks for another shape. That is harmless if their distribution stays.
    shifts = np.asarray(trained, float) - np.asarray(padded_trained, float)
    error = shifts.std(axis=0, ddof=1) / np.sqrt(_KEYS)
    return bool((np.abs(shifts.mean(axis=0)) > _STANDARD_ERRORS * error + rounding).any())


def _perturbed(params: PyTree) -> PyTree:
    """Weights that start at zero, such as biases and gates, would hide what they let through."""
    noise = optax.tree.random_like(jax.random.key(1), params)
    return jax.tree.map(lambda x, y: x + y * 0.5 * (x.std() or 0.5), params, noise)


def _real_logits(model: CtcModel, params: PyTree, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """[positions, tokens] in evaluation, and [keys, positions, tokens] in training."""
    front_end, rng = model.front_end, np.random.default_rng(0)
    # Off centre, so that a mean over the padding differs from the utterance's own.
    features = [rng.normal(0.5, 1, (n * front_end.stride, front_end.channels)) for n in _POSITIONS]
    batch = Batch.of_rows(features, [], shape, front_end)

    def real(params: PyTree, key: jax.Array | None) -> jax.Array:
        logits = model.logits(params, jax.tree.map(jnp.asarray, batch), key)
        return jnp.concatenate([logits[row, :count] for row, count in enumerate(_POSITIONS)])

    @jax.jit
    def both(params: PyTree) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(jax.random.key(2), _KEYS)
        return real(params, None), jax.lax.map(lambda key: real(params, key), keys)

    return both(params)
