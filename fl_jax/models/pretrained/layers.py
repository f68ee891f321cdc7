"""The layers that the pretrained networks share, with PyTorch's names and layouts.

A network is built of shapes alone, and gets its weights from a checkpoint.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from fl_jax.execution.sharding import with_rows_divided
from fl_jax.models.products import product, widened
from fl_jax.speech import draws

Activation = Callable[[Array], Array]
Config = Mapping[str, Any]  # A checkpoint's.
# What a backward pass may keep: the output of a `Linear`, or of one that widens its input.
PRODUCT, WIDE_PRODUCT = "product", "wide product"

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


class Context(NamedTuple):
    """What a stage knows of a batch, beside its input.

    Attributes:
      frames: Each row's length before the first stage.
      real: The positions that are not padding.
      lengths: How many of each row's keys attention sees; None is all.
      seeds: Dropout's, for each position; None turns it off.
      is_fused: Attention is cuDNN's, where the device has it.
    """

    frames: Int[Array, " rows"]
    real: Bool[Array, "rows positions"]
    lengths: Any = None
    dropout: float = 0.0
    seeds: Array | None = None
    is_fused: bool = False

    def drop(self, x: Array) -> Array:
        if self.seeds is None:
            return x
        by_position = x.reshape(*self.seeds.shape, -1)
        return draws.dropout(by_position, self.dropout, self.seeds).reshape(x.shape)

    def child(self, index: Array | int) -> "Context":
        """With other draws."""
        return self if self.seeds is None else self._replace(seeds=draws.derive(self.seeds, index))


class Stage(NamedTuple):
    """A part of an encoder, after which it can be cut: all that goes on is [rows, steps, width].

    A position has one step or, before a later stage shortens them, several.

    Attributes:
      is_bulky: It is one module, whose values for a row are as much as a CPU's cache holds.
      is_cheap: It costs little more than reading its output would.
    """

    modules: tuple[nnx.Module, ...]
    apply: Callable[[Array, Context], Array]
    is_bulky: bool = False
    is_cheap: bool = False


@functools.cache  # Blocks are alike only if their functions are the same.
def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"its activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
    # The backward pass then keeps only its input: memory costs more than computing again.
    return jax.checkpoint(functools.partial(widened, _ACTIVATIONS[name]))


def weight(*shape: int) -> Any:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def along_channels(vector: nnx.Param, x: Array) -> Array:
    return jax.lax.broadcast_to_rank(vector[...].astype(x.dtype), x.ndim)


class Table(nnx.Module):
    def __init__(self, entries: int, width: int) -> None:
        self.weight = weight(entries, width)


class Linear(nnx.Module):
    """It computes in the type of its input."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        self.weight = weight(outputs, inputs)
        self.bias = weight(outputs) if bias else None
        self.lora_a: Any = nnx.data(None)
        self.lora_b: Any = nnx.data(None)

    def add_adapter(self, rank: int) -> None:
        outputs, inputs = self.weight.shape
        self.lora_a, self.lora_b = weight(inputs, rank), weight(rank, outputs)

    def __call__(self, x: Array) -> Array:
        matrix = self.weight[...].reshape(self.weight.shape[:2])
        y = with_rows_divided(product("...i,oi->...o", with_rows_divided(x), matrix))
        if self.lora_a is not None:
            # Kept apart from the matrix, which a chunk's clients can then share.
            y += x @ self.lora_a[...].astype(x.dtype) @ self.lora_b[...].astype(x.dtype)
        y = (y if self.bias is None else y + along_channels(self.bias, y)).astype(x.dtype)
        return checkpoint_name(y, WIDE_PRODUCT if y.shape[-1] > x.shape[-1] else PRODUCT)


class Pointwise(Linear):
    """A convolution of size 1 along so many axes. It takes no adapter."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, axes: int = 1) -> None:
        super().__init__(inputs, outputs, bias=bias)
        self.weight = weight(outputs, inputs, *[1] * axes)


class Convolution(nnx.Module):
    """Over time."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, *, bias: bool, padding: int = 0
    ) -> None:
        self.weight = weight(outputs, inputs, size)
        self.bias = weight(outputs) if bias else None
        self.size, self.stride, self.padding = size, stride, padding

    def __call__(self, x: Float[Array, "rows frames inputs"]) -> Array:
        """As matrix products: inside a loop, XLA's CPU back end is quick at few convolutions.

        The frames are read in blocks of `stride`, and each product takes one block's taps.
        """
        rows, frames, inputs = x.shape
        length = (frames + 2 * self.padding - self.size) // self.stride + 1
        firsts = range(0, self.size, self.stride)
        needed = (length + len(firsts) - 1) * self.stride
        in_time = (self.padding, needed - frames - self.padding, 0)
        x = jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), in_time, (0, 0, 0)])
        blocks, y = x.reshape(rows, -1, self.stride * inputs), jnp.zeros((), x.dtype)
        for block, first in enumerate(firsts):
            taps = self.weight[...].T[first : first + self.stride].astype(x.dtype)
            matrix = taps.reshape(-1, taps.shape[-1])
            y += product("rti,io->rto", blocks[:, block : block + length, : len(matrix)], matrix)
        return (y if self.bias is None else y + along_channels(self.bias, y)).astype(x.dtype)


class Norm(nnx.Module):
    """LayerNorm or, over time, a GroupNorm with a group for each channel."""

    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        self.weight, self.bias, self.epsilon = weight(width), weight(width), epsilon

    def __call__(self, x: Array) -> Array:
        return self._normed(x, functools.partial(jnp.mean, axis=-1, keepdims=True))

    def over_time(self, x: Float[Array, "rows frames width"], frames: Int[Array, " rows"]) -> Array:
        """With the statistics of each row's own frames, so that padding changes nothing."""
        real = (jnp.arange(x.shape[1])[None] < frames[:, None])[..., None]

        def mean(values: Array) -> Array:
            total = jnp.where(real, values, 0).sum(axis=1, keepdims=True)
            return total / jnp.maximum(frames, 1)[:, None, None]

        return self._normed(x, mean)

    def _normed(self, x: Array, mean: Callable[[Array], Array]) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        centred = wide - mean(wide)
        y = centred * jax.lax.rsqrt(mean(jnp.square(centred)) + self.epsilon)
        return (y * along_channels(self.weight, y) + along_channels(self.bias, y)).astype(x.dtype)


class FeedForward(nnx.Module):
    def __init__(
        self,
        width: int,
        inner: int,
        activation_name: str,
        *,
        halved: bool = False,
        bias: bool = True,
        names: tuple[str, str] = ("intermediate_dense", "output_dense"),
    ) -> None:
        setattr(self, names[0], Linear(width, inner, bias=bias))
        setattr(self, names[1], Linear(inner, width, bias=bias))
        self.activation, self.halved, self.names = activation(activation_name), halved, names

    def __call__(self, x: Array, context: Context) -> Array:
        widen, narrow = (getattr(self, name) for name in self.names)
        y = narrow(self.activation(widen(x)))
        return y / 2 if self.halved else y


def branch(module: Any, norm: Norm | None = None) -> Stage:
    """It adds to its input what `module` makes of that, after any `norm`."""
    if norm is None:
        return Stage((module,), lambda x, context: x + context.drop(module(x, context)))
    return Stage((norm, module), lambda x, context: x + context.drop(module(norm(x), context)))


def norm_stage(norm: Norm) -> Stage:
    return Stage((norm,), lambda x, context: norm(x), is_cheap=True)
