"""A user's own recogniser in place of ours."""

import abc
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from fl_jax.errors import UsageError
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.nnx_model import NnxModel
from fl_jax.models.selection import Selection
from fl_jax.models.speech_model import mean_loss, parameter_count
from fl_jax.speech.augment import SpecAugment, visible_features
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.draws import Seeds
from fl_jax.speech.features.log_mel import LogMel
from fl_jax.speech.tokenizer import Tokenizer
from fl_jax.trees.axes import with_leading_axis

_STRIDE = 3

# For the probe that shows a model the same utterances with less and with more padding.
_POSITIONS = (24, 9)
_LABELS = ([1, 2, 3], [2])
_SHAPES = (Shape(rows=2, positions=24, slots=1, labels=3), Shape(5, 67, 1, 8))
_KEYS = 32
_STANDARD_ERRORS = 7


class _UsersModel(NnxModel):
    """For a module made by `make(tokens, rngs)`."""

    _probed: str  # What `_outputs` gives.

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

    @abc.abstractmethod
    def _outputs(self, params: PyTree, batch: Batch, key: PRNGKeyArray | None) -> list[Array]:
        """For the probe's utterances: what would show that their loss follows the padding."""

    @abc.abstractmethod
    def _decoded(self, params: PyTree, batch: Batch) -> Int[Array, "rows length"]: ...

    def best_tokens(self, params: PyTree, batch: Batch) -> Int[Array, "rows length"]:
        """Each row alone. As a teacher, it must not let one speaker sway another's labels."""
        return jax.vmap(lambda row: self._decoded(params, with_leading_axis(row))[0])(batch)

    def _inputs(self, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array, Array | None]:
        """The module's features, lengths and key."""
        timeline = self.timeline(batch)
        seeds = None if key is None else Seeds.of(jax.random.fold_in(key, 0), timeline)
        features = visible_features(batch.features, timeline, self._augment, seeds)
        features = features.reshape(batch.features.shape).astype(jnp.float32)
        if key is not None:  # A step's micro-batches share a key, and must not share their masks.
            key = jax.random.fold_in(key, 1 + batch.numbers[0, 0])
        return features, jnp.asarray(batch.frames[:, 0]), key

    def step_operations(self, rows: int, positions: int) -> float:
        return 6 * parameter_count(self) * rows * positions

    def require_independence_of_padding(self) -> None:
        unmasked = copy.copy(self)  # SpecAugment's masks would only blur the comparison.
        unmasked._augment = SpecAugment(frequency_masks=0, time_masks=0)
        if _depends_on_padding(unmasked):
            raise UsageError(
                f"The {self._probed} of model.custom change with the padding around an utterance. "
                "Its updates would then follow the batches' shapes, and we state no ε that rests "
                "on those.\nUse its `lengths` argument to mask attention, convolutions and "
                "statistics, or train without noise."
            )


class CustomModel(_UsersModel, CtcTraining):
    """Its module is called as `module(features, lengths, key)`, and gives CTC's logits."""

    _probed = "logits"

    def logits(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        logits = nnx.merge(self._graph, params)(*self._inputs(batch, key))
        if logits.shape[:-1] != self.real(batch).shape:
            raise UsageError(
                f"The model turned features {batch.features.shape} into logits {logits.shape}. It "
                f"must give one vector for every {_STRIDE} frames."
            )
        return logits

    def _decoded(self, params: PyTree, batch: Batch) -> Int[Array, "rows positions"]:
        return CtcTraining.best_tokens(self, params, batch)

    def _outputs(self, params: PyTree, batch: Batch, key: PRNGKeyArray | None) -> list[Array]:
        return [_real_part(self.logits(params, batch, key), stride=1)]


class WithOwnLoss(_UsersModel):
    """Its module has `loss(features, lengths, labels, key)` and `decode(features, lengths)`."""

    _probed = "losses"
    # Its tokens do not say when they were heard, so pieces of long audio cannot overlap.
    row_lengths = NnxModel.row_lengths._replace(overlap=0)

    def can_learn(self, targets: np.ndarray, positions: int) -> bool:
        return True

    def loss(
        self, params: PyTree, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        is_real = batch.frames[:, 0] > 0
        return mean_loss(jnp.where(is_real, self._losses(params, batch, key), 0), is_real, batch)

    def _decoded(self, params: PyTree, batch: Batch) -> Int[Array, "rows length"]:
        features, lengths, _ = self._inputs(batch, None)
        module: Any = nnx.merge(self._graph, params)
        tokens = module.decode(features, lengths)
        is_whole = jnp.issubdtype(tokens.dtype, jnp.integer)
        if not is_whole or tokens.ndim < 2 or len(tokens) != len(features):
            raise UsageError(
                f"`decode` turned features {features.shape} into {tokens.dtype} {tokens.shape}. "
                "It must give integers [rows, length]."
            )
        return tokens

    def transcript(self, best_tokens: np.ndarray) -> str:
        return self.tokenizer.decode(best_tokens[best_tokens > 0].tolist())

    def _losses(self, params: PyTree, batch: Batch, key: PRNGKeyArray | None) -> Array:
        features, lengths, key = self._inputs(batch, key)
        # An empty row repeats the first, since its loss might be NaN, and spoil the gradient.
        row = jnp.where(lengths > 0, jnp.arange(len(lengths)), 0)
        given = (features[row], lengths[row], jnp.maximum(batch.labels, 0)[row])
        module: Any = nnx.merge(self._graph, params)
        losses = module.loss(*given, key)
        if jnp.shape(losses) != lengths.shape:
            raise UsageError(
                f"`loss` turned features {features.shape} into {jnp.shape(losses)}. It must give "
                "one number for each row."
            )
        return losses

    def _outputs(self, params: PyTree, batch: Batch, key: PRNGKeyArray | None) -> list[Array]:
        """A slight change at an utterance's edge is lost in its loss, but not in the gradient."""

        def losses_of(features: Array) -> Array:
            return self._losses(params, batch._replace(features=features), key)[: len(_POSITIONS)]

        losses, backward = jax.vjp(losses_of, batch.features.astype(jnp.float32))
        return [losses, _real_part(backward(jnp.ones_like(losses))[0], _STRIDE)]


def _real_part(rows: Array, stride: int) -> Array:
    """Of the probe's utterances, end to end. A position has `stride` steps."""
    return jnp.concatenate([rows[row, : count * stride] for row, count in enumerate(_POSITIONS)])


def kind_for(make: Callable[[int, nnx.Rngs], nnx.Module], tokens: int) -> type[_UsersModel]:
    module = nnx.eval_shape(lambda: make(tokens, nnx.Rngs(0)))
    has_both = all(inspect.ismethod(getattr(module, name, None)) for name in ("loss", "decode"))
    return WithOwnLoss if has_both else CustomModel


def _depends_on_padding(model: _UsersModel) -> bool:
    """Whether more rows and longer ones change its outputs. A probe can miss a dependence."""
    params = _perturbed(model.init(jax.random.key(0)))
    with jax.default_matmul_precision("highest"):
        tight, padded = (_probe(model, params, shape) for shape in _SHAPES)
    return any(map(_differ, *tight, *padded))


def _differ(plain: Array, trained: Array, padded_plain: Array, padded_trained: Array) -> bool:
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


def _probe(model: _UsersModel, params: PyTree, shape: Shape) -> tuple[list[Array], list[Array]]:
    """Its outputs in evaluation, and for each of some keys in training."""
    front_end, rng = model.front_end, np.random.default_rng(0)
    # Off centre, so that a mean over the padding differs from the utterance's own.
    features = [rng.normal(0.5, 1, (n * front_end.stride, front_end.channels)) for n in _POSITIONS]
    batch = Batch.of_rows(features, _LABELS, shape, front_end)

    def real(params: PyTree, key: jax.Array | None) -> list[Array]:
        return model._outputs(params, jax.tree.map(jnp.asarray, batch), key)

    @jax.jit
    def both(params: PyTree) -> tuple[list[Array], list[Array]]:
        keys = jax.random.split(jax.random.key(2), _KEYS)
        return real(params, None), jax.lax.map(lambda key: real(params, key), keys)

    return both(params)
