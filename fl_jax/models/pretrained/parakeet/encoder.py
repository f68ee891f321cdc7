"""The FastConformer (arXiv:2305.05084): convolutions that shorten the log-mels, then blocks."""

import itertools
import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fl_jax.models.pretrained.attention import attend, by_head, head_width
from fl_jax.models.pretrained.conformer import GatedConvolution, Hidden, by_key, zeros_after
from fl_jax.models.pretrained.layers import (
    Config,
    Context,
    FeedForward,
    Linear,
    Norm,
    Pointwise,
    Stage,
    activation,
    along_channels,
    branch,
    norm_stage,
    weight,
)
from fl_jax.models.products import product
from fl_jax.speech.features.front_end import position_count

KERNEL, STRIDE = 3, 2  # Of each convolution that shortens.

_LONGEST_WAVE = 10_000
_VARIANCE_FLOOR = 1e-5

Image = Float[Array, "rows frames bands channels"]


class FastConformer(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.subsampling = Subsampling(config)
        self.layers = nnx.List([Block(config) for _ in range(config["num_hidden_layers"])])

    def stages(self) -> list[Stage]:
        below = Stage((self.subsampling,), self.subsampling, is_bulky=True)
        return [below, *(stage for block in self.layers for stage in block.stages())]


class Subsampling(nnx.Module):
    """Each convolution halves the frames and the bands. After the first, it has two parts."""

    def __init__(self, config: Config) -> None:
        channels, factor = config["subsampling_conv_channels"], config["subsampling_factor"]
        layers: dict[str, nnx.Module] = {"0": Halving(channels)}
        # A checkpoint's numbers count the activations too.
        for number in range(2, 3 * int(math.log2(factor)) - 1, 3):
            layers[str(number)] = Halving(channels)
            layers[str(number + 1)] = Pointwise(channels, channels, axes=2)
        self.layers = nnx.Dict(layers)
        self.linear = Linear(channels * (config["num_mel_bins"] // factor), config["hidden_size"])
        self.activation = activation(config["subsampler_hidden_act"])
        self.scale = config["hidden_size"] ** 0.5 if config["scale_input"] else 1

    def __call__(self, mels: Float[Array, "rows frames bands"], context: Context) -> Hidden:
        x, frames = mels[..., None], context.frames
        for number in sorted(map(int, self.layers)):
            layer = self.layers[str(number)]
            if isinstance(layer, Halving):
                x, frames = zeros_after(frames, x), position_count(frames, STRIDE)
            x = layer(x)
            if number % 3 == 0:
                x = self.activation(x)
        return self.linear(x.mT.reshape(*x.shape[:2], -1)) * self.scale


class Halving(nnx.Module):
    """Each channel is convolved alone. An input of one channel serves them all."""

    def __init__(self, channels: int) -> None:
        self.weight, self.bias = weight(channels, 1, KERNEL, KERNEL), weight(channels)

    def __call__(self, x: Image) -> Image:
        (_, frames, bands, _), taps = x.shape, self.weight[...].T
        padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        y = jnp.expand_dims(self.bias[...], (0, 1, 2))
        for frame, band in itertools.product(range(KERNEL), repeat=2):
            seen = padded[:, frame : frame + frames : STRIDE, band : band + bands : STRIDE]
            y += seen * taps[band, frame][None, None]
        return y.astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, bias = config["hidden_size"], config["attention_bias"]
        sizes = (width, config["intermediate_size"], config["hidden_act"])
        self.feed_forward1, self.feed_forward2 = (
            FeedForward(*sizes, halved=True, bias=bias, names=("linear1", "linear2"))
            for _ in range(2)
        )
        self.self_attn = RelativeAttention(width, config["num_attention_heads"], bias)
        self.conv = ConvolutionModule(config)
        self.norm_feed_forward1, self.norm_feed_forward2 = Norm(width), Norm(width)
        self.norm_self_att, self.norm_conv, self.norm_out = Norm(width), Norm(width), Norm(width)

    def stages(self) -> list[Stage]:
        return [
            branch(self.feed_forward1, self.norm_feed_forward1),
            branch(self.self_attn, self.norm_self_att),
            branch(self.conv, self.norm_conv),
            branch(self.feed_forward2, self.norm_feed_forward2),
            norm_stage(self.norm_out),
        ]


class RelativeAttention(nnx.Module):
    """Transformer-XL's (arXiv:1901.02860): a query meets each key, and that key's distance."""

    def __init__(self, width: int, heads: int, bias: bool) -> None:
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(width, width, bias=bias) for _ in range(4)
        )
        self.relative_k_proj = Linear(width, width, bias=False)
        self.bias_u, self.bias_v = (weight(heads, head_width(width, heads)) for _ in range(2))

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        queries, keys, values = (
            by_head(linear(x), self.heads) for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        for_keys, for_distances = (
            (queries + bias[...][:, None, None]).astype(x.dtype)
            for bias in (self.bias_u, self.bias_v)
        )
        distances = self.relative_k_proj(_distances(*x.shape[1:]).astype(x.dtype))
        own = (for_distances, by_head(distances[None], self.heads)[:, 0])
        attended = attend((for_keys, keys, values), context.lengths, bias=_by_distance, own=own)
        return self.o_proj(attended)


def _distances(length: int, width: int) -> Float[Array, "2*length width"]:
    """Sines and cosines in turn, of how far a key lies before its query, as `by_key` needs them."""
    rates = 1 / _LONGEST_WAVE ** (jnp.arange(0, width, 2) / width)
    angles = jnp.outer(jnp.arange(length - 1, -length - 1, -1), rates)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(2 * length, width)


def _by_distance(_: Array, queries: Hidden, distances: Array) -> Float[Array, "rows queries keys"]:
    return by_key(product("rqc,dc->rqd", queries, distances)) * queries.shape[-1] ** -0.5


class ConvolutionModule(GatedConvolution):
    def __init__(self, config: Config) -> None:
        sizes = (config["hidden_size"], config["conv_kernel_size"], config["hidden_act"])
        super().__init__(*sizes, bias=config["convolution_bias"], is_causal=False)
        self.norm = FrozenBatchNorm(config["hidden_size"])

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return self.convolved(x, context.lengths, self.norm)


class FrozenBatchNorm(nnx.Module):
    """With the checkpoint's statistics in training too. New ones would bypass clipping."""

    def __init__(self, width: int) -> None:
        self.weight, self.bias = weight(width), weight(width)
        self.running_mean, self.running_var = weight(width), weight(width)

    def __call__(self, x: Hidden) -> Hidden:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        scale, bias, mean, variance = (
            along_channels(vector, wide)
            for vector in (self.weight, self.bias, self.running_mean, self.running_var)
        )
        return ((wide - mean) * (scale / jnp.sqrt(variance + _VARIANCE_FLOOR)) + bias).astype(
            x.dtype
        )
