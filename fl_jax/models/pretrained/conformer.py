"""The parts of a Conformer block (arXiv:2005.08100) that w2v-BERT and Parakeet share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fl_jax.models.pretrained.layers import (
    Activation,
    Pointwise,
    activation,
    along_channels,
    weight,
)
from fl_jax.models.products import depthwise_convolution

Hidden = Float[Array, "rows steps width"]


class GatedConvolution(nnx.Module):
    """A family adds the norms, which differ in their kinds and names."""

    def __init__(
        self, width: int, size: int, activation_name: str, *, bias: bool, is_causal: bool
    ) -> None:
        self.pointwise_conv1 = Pointwise(width, 2 * width, bias=bias)
        self.depthwise_conv = Depthwise(width, size, size - 1 if is_causal else size // 2, bias)
        self.pointwise_conv2 = Pointwise(width, width, bias=bias)
        self.activation = activation(activation_name)

    def convolved(self, x: Hidden, lengths: Int[Array, " rows"], norm: Activation) -> Hidden:
        x = zeros_after(lengths, jax.nn.glu(self.pointwise_conv1(x)))
        return self.pointwise_conv2(self.activation(norm(self.depthwise_conv(x))))


class Depthwise(nnx.Module):
    """Each channel is convolved alone. A step sees `before` earlier ones."""

    def __init__(self, width: int, size: int, before: int, bias: bool) -> None:
        self.weight, self.before = weight(width, 1, size), before
        self.bias = weight(width) if bias else None

    def __call__(self, x: Hidden) -> Hidden:
        y = depthwise_convolution(x, self.weight[...].T, self.before)
        return (y if self.bias is None else y + along_channels(self.bias, y)).astype(x.dtype)


def by_key(scores: Float[Array, "rows length 2*length"]) -> Float[Array, "rows length length"]:
    """From each query's scores for a key that lies 1 − length to length steps after it.

    By slicing alone. The gradient of a gather would be a scatter, which is slow.
    """
    rows, length, _ = scores.shape
    # In rows that are one shorter, each query's scores begin one distance earlier.
    flat = scores.reshape(rows, -1)[:, length - 1 : -1]
    return flat.reshape(rows, length, 2 * length - 1)[..., :length]


def zeros_after(lengths: Int[Array, " rows"], x: Float[Array, "rows steps ..."]) -> Array:
    is_real = jnp.arange(x.shape[1])[None] < lengths[:, None]
    return jnp.where(jnp.expand_dims(is_real, range(2, x.ndim)), x, 0)
