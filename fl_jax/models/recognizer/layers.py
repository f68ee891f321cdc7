"""The parts of the recogniser."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, UInt32

from fl_jax.execution.sharding import with_rows_divided
from fl_jax.models import fused_attention
from fl_jax.models.products import rounded_product
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.performance import traced_performance
from fl_jax.speech.batch import Timeline
from fl_jax.speech.draws import derive, dropout, uniform
from fl_jax.speech.features.front_end import position_count
from fl_jax.speech.features.log_mel import FRAMES_PER_SECOND, MELS

Activations = Float[Array, "rows positions width"]

KERNEL, STRIDE = 7, 3
_NORM_EPSILON, _MOST_PARTS = 1e-5, 32
_LEAST_ROUNDED_WIDTH = 96
_CAPE_SHIFT_SECONDS = 30.0
_CAPE_TOP_FREQUENCY = 30.0
# Of x¹³, x¹¹, … x, in a polynomial that matches sin(2πx) on [−½, ½].
_TURNS = np.linspace(-0.5, 0.5, 101)
_SINE_COEFFICIENTS = np.polyfit(_TURNS, np.sin(2 * np.pi * _TURNS), 13)[::2].tolist()
# The name of the values that a block keeps for its backward pass, which computes the rest again.
KEPT = "kept"


class Subsampling(nnx.Module):
    """A convolution of kernel 7 and stride 3, then a gated linear unit."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.conv = linear(
            architecture, rngs, KERNEL * MELS, 2 * architecture.size.width, bias=True
        )

    def __call__(self, features: Float[Array, "rows positions STRIDE MELS"]) -> Activations:
        # A matrix product over patches: vmapped over clients, lax.conv becomes a slow grouped one.
        x = jnp.pad(features.reshape(*features.shape[:2], -1), [(0, 0), (1, 1), (0, 0)])
        patches = jnp.concatenate([x[:, :-2], x[:, 1:-1], x[:, 2:, :MELS]], axis=-1)
        return jax.nn.glu(with_rows_divided(self.conv(patches)))


class Block(nnx.Module):
    """Self-attention within each utterance, then a ReLU MLP."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        (_, width, mlp), matrix = architecture.size, functools.partial(linear, architecture, rngs)
        self.architecture = architecture
        self.attention_norm = LayerNorm(width, architecture.dtype, rngs)
        self.qkv, self.output = matrix(width, 3 * width), matrix(width, width)
        self.mlp_norm = LayerNorm(width, architecture.dtype, rngs)
        self.up, self.down = matrix(width, mlp), matrix(mlp, width)

    def __call__(
        self, x: Activations, timeline: Timeline, seeds: UInt32[Array, "rows positions"] | None
    ) -> Activations:
        x = with_rows_divided(x)
        x = self._residual(x, self.attention_norm, lambda x: self._attend(x, timeline, seeds))
        return self._residual(x, self.mlp_norm, lambda x: self._mlp(x, seeds))

    def _residual(
        self, x: Activations, norm: nnx.LayerNorm, branch: Callable[[Activations], Activations]
    ) -> Activations:
        if self.architecture.layer_norm == "pre":
            return x + branch(norm(x))
        return norm(x + branch(x))

    def _attend(self, x: Activations, timeline: Timeline, seeds: Array | None) -> Activations:
        heads = self.architecture.heads
        rate = 0 if seeds is None else self.architecture.dropout
        query, key, value = (
            part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(_kept(self.qkv(x)), 3, -1)
        )
        visible = timeline.real[:, None] & (timeline.slot[:, :, None] == timeline.slot[:, None])
        if self.architecture.attention == "cudnn" and not rate and traced_performance().cudnn:
            return _kept(self.output(_fused(query, key, value, timeline, visible).reshape(x.shape)))
        query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
        query = query * query.shape[-1] ** -0.5
        scores = jnp.where(visible[:, None], _scores(query, key), -1e30)
        peak = _kept(jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        weights = jnp.exp(scores - peak)
        if seeds is not None:
            seeds = derive(seeds[:, None], jnp.arange(heads)[:, None])
        thinned = dropout(weights.astype(x.dtype), rate, seeds, timeline.offset[:, None, None])
        # The softmax's division comes last, where there are far fewer numbers to divide.
        mixed = _kept(thinned @ value) / _kept(weights.sum(axis=-1, keepdims=True))
        return _kept(self.output(mixed.astype(x.dtype).swapaxes(1, 2).reshape(x.shape)))

    def _mlp(self, x: Activations, seeds: Array | None) -> Activations:
        if seeds is not None:
            seeds = derive(seeds, self.architecture.heads)  # The heads have the indices below it.
        hidden = jax.nn.relu(_kept(self.up(x)))
        return with_rows_divided(self.down(dropout(hidden, self.architecture.dropout, seeds)))


def _kept(x: Array) -> Array:
    return checkpoint_name(with_rows_divided(x), KEPT)


@jax.custom_vjp
def _scores(query: Array, key: Array) -> Array:
    return jnp.einsum("rhqd,rhkd->rhqk", query, key, preferred_element_type="float32")


def _scores_backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # JAX's own rule would take these two products in float32, whatever the inputs' type.
    query, key = inputs
    dy = dy.astype(query.dtype)
    return dy @ key, jnp.einsum("rhqk,rhqd->rhkd", dy, query)


_scores.defvjp(lambda query, key: (_scores.fun(query, key), (query, key)), _scores_backward)


def _fused(query: Array, key: Array, value: Array, timeline: Timeline, visible: Array) -> Array:
    if timeline.frames.shape[1] > 1:
        return fused_attention.by_mask(query, key, value, visible)
    lengths = timeline.real.sum(axis=1)
    return fused_attention.by_lengths(query, key, value, lengths, is_causal=False)


def position_encoding(
    architecture: Architecture, timeline: Timeline, shift_seeds: Array | None
) -> Activations:
    """Sines, then cosines, of each position's index or, for CAPE, of its time.

    CAPE's times are in seconds, centred on the utterance, and in training shifted by one draw.
    """
    width = architecture.size.width
    frequencies = 10_000.0 ** (-np.arange(0, width, 2) / width)
    origin = jnp.zeros(timeline.frames.shape, "float32")
    if architecture.positions == "cape":
        seconds = STRIDE / FRAMES_PER_SECOND
        frequencies *= _CAPE_TOP_FREQUENCY * seconds
        origin = (1 - position_count(timeline.frames, STRIDE)) / 2
        if shift_seeds is not None:
            origin += (2 * uniform(shift_seeds, 1)[..., 0] - 1) * _CAPE_SHIFT_SECONDS / seconds
    turns = np.tile(frequencies, 2) / (2 * np.pi)
    quarter_for_cosines = np.repeat([0, 0.25], width // 2)
    times = (timeline.offset + timeline.spread(origin))[..., None]
    phase = times * turns[None, None] + quarter_for_cosines[None, None]
    return _sine_of_turns(phase).astype(activation_type(architecture.dtype))


def _sine_of_turns(turns: Array) -> Array:
    """sin(2π·turns) to 10⁻⁶. On a CPU, `jnp.sin` is a scalar call that stalls its whole fusion."""
    x = turns - jnp.round(turns)
    return x * functools.reduce(lambda total, c: total * x * x + c, _SINE_COEFFICIENTS)


def activation_type(dtype: str) -> str:
    """A CPU has bfloat16 instructions for products alone, and would convert around all the rest."""
    return "float32" if traced_performance().own_bfloat16_products else dtype


def _in_activation_type(arrays: Any, /, *, dtype: Any = None, inexact: bool = True) -> Any:
    return nnx.nn.dtypes.promote_dtype(arrays, dtype=activation_type(dtype), inexact=inexact)


def linear(
    architecture: Architecture, rngs: nnx.Rngs, inputs: int, outputs: int, *, bias: bool = False
) -> nnx.Linear:
    limit = inputs**-0.5
    within_limit: Any = functools.partial(jax.random.uniform, minval=-limit, maxval=limit)
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.lecun_uniform() if bias else within_limit,
        bias_init=within_limit,
        dtype=architecture.dtype,
        promote_dtype=_in_activation_type,
        dot_general=_dense if architecture.dtype == "float32" else _rounded_dense,
        rngs=rngs,
    )


def _dense(x: Array, kernel: Array, *dimensions: object, **options: object) -> Array:
    return _matmul(x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], -1)


def _rounded_dense(x: Array, kernel: Array, *dimensions: object, **options: object) -> Array:
    """In bfloat16 where the activations are, and else only if that repays the rounding."""
    if x.dtype == jnp.bfloat16 or min(kernel.shape) < _LEAST_ROUNDED_WIDTH:
        return _dense(x, kernel)
    rows = x.reshape(-1, len(kernel))
    return rounded_product("ri,io->ro", rows, kernel).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _matmul(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _matmul_backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # JAX's own rule transposes the kernel's gradient, which costs a CPU a strided copy of dy.
    x, kernel = inputs
    return dy @ kernel.T, jax.lax.dot_general(x, dy, (((0,), (0,)), ((), ())))


_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)


class LayerNorm(nnx.LayerNorm):
    """With a backward pass of few kernels.

    JAX's own keeps more values between kernels, and XLA sums the scale's and the bias's gradients
    over all positions on a few of a GPU's cores. On an H100, that took 6% of the paper's step.
    """

    def __init__(self, width: int, dtype: str, rngs: nnx.Rngs) -> None:
        super().__init__(width, epsilon=_NORM_EPSILON, dtype=dtype, rngs=rngs)

    def __call__(self, x: Activations, *, mask: Array | None = None) -> Activations:
        assert mask is None  # Each position is normed alone.
        assert self.scale is not None
        assert self.bias is not None
        return _normed(x, self.scale[...], self.bias[...])


@jax.custom_vjp
def _normed(x: Activations, scale: Array, bias: Array) -> Activations:
    return (_standardised(x)[0] * scale[None, None] + bias[None, None]).astype(x.dtype)


def _normed_backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array, Array]:
    x, scale = inputs
    (unit, inverse_spread), dy = _standardised(x), dy.astype("float32")
    slope = dy * scale[None, None]
    along = (slope * unit).mean(axis=-1, keepdims=True)
    dx = inverse_spread * (slope - slope.mean(axis=-1, keepdims=True) - unit * along)
    # In parts, which the barrier keeps XLA from merging into one sum again.
    parts = math.gcd(x.shape[0] * x.shape[1], _MOST_PARTS)
    partial = [each.reshape(parts, -1, len(scale)).sum(axis=1) for each in (dy * unit, dy)]
    of_scale, of_bias = (each.sum(axis=0) for each in jax.lax.optimization_barrier(partial))
    return dx.astype(x.dtype), of_scale.astype(scale.dtype), of_bias.astype(scale.dtype)


_normed.defvjp(lambda x, scale, bias: (_normed.fun(x, scale, bias), (x, scale)), _normed_backward)


def _standardised(x: Activations) -> tuple[Array, Array]:
    """With zero mean and unit variance, in float32, and the factor that made it so."""
    x = x.astype("float32")
    mean = x.mean(axis=-1, keepdims=True)
    variance = jnp.maximum(jnp.square(x).mean(axis=-1, keepdims=True) - jnp.square(mean), 0)
    inverse_spread = jax.lax.rsqrt(variance + _NORM_EPSILON)
    return (x - mean) * inverse_spread, inverse_spread
