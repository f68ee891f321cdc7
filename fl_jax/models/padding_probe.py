"""Shows a model the same utterances with less and with more padding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from fl_jax.models.ctc_model import CtcModel
from fl_jax.speech.batch import Batch, Shape

_POSITIONS = (24, 9)
_SHAPES = (Shape(rows=2, positions=24, slots=1, labels=1), Shape(5, 67, 1, 1))
_KEYS = 32
_STANDARD_ERRORS = 7


def depends_on_padding(model: CtcModel) -> bool:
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
