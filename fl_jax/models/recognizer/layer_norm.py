"""LayerNorm, with a backward pass that suits an accelerator.

JAX's own keeps more values between kernels, and XLA sums the gradients of the scale and the bias
over all positions on a few of a GPU's cores. On an H100, those sums took 6% of the paper's step.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fl_jax.performance import traced_performance

Activations = Float[Array, "rows positions width"]

_EPSILON = 1e-5
_MOST_PARTS = 32


class LayerNorm(nnx.LayerNorm):
    def __init__(self, width: int, dtype: str, rngs: nnx.Rngs) -> None:
        super().__init__(width, epsilon=_EPSILON, dtype=dtype, rngs=rngs)

    def __call__(self, x: Activations, *, mask: Array | None = None) -> Activations:
        if not traced_performance().own_layer_norm or mask is not None:
            return super().__call__(x, mask=mask)
        assert self.scale is not None
        assert self.bias is not None
        return _normed(x, self.scale[...], self.bias[...])


@jax.custom_vjp
def _normed(x: Activations, scale: Array, bias: Array) -> Activations:
    return (_standardised(x)[0] * scale[None, None] + bias[None, None]).astype(x.dtype)


def _backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array, Array]:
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


_normed.defvjp(lambda x, scale, bias: (_normed.fun(x, scale, bias), (x, scale)), _backward)


def _standardised(x: Activations) -> tuple[Array, Array]:
    """With zero mean and unit variance, in float32, and the factor that made it so."""
    x = x.astype("float32")
    mean = x.mean(axis=-1, keepdims=True)
    variance = jnp.maximum(jnp.square(x).mean(axis=-1, keepdims=True) - jnp.square(mean), 0)
    inverse_spread = jax.lax.rsqrt(variance + _EPSILON)
    return (x - mean) * inverse_spread, inverse_spread
