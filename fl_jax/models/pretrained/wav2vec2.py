"""wav2vec2 (arXiv:2006.11477), HuBERT (arXiv:2106.07447) and MMS, which share one network.

It has convolutions over raw audio, a transformer, and a CTC head.
"""

import math
import re
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from fl_jax.checks import require_choice
from fl_jax.models.pretrained.attention import Attention
from fl_jax.models.pretrained.checkpoint import Checkpoint, require_settings
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.pretrained.layers import (
    Config,
    Context,
    Convolution,
    FeedForward,
    Linear,
    Norm,
    Stage,
    activation,
    along_channels,
    branch,
    norm_stage,
    weight,
)
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.products import grouped_convolution
from fl_jax.models.speech_model import RowLengths
from fl_jax.speech.batch import Batch
from fl_jax.speech.features.front_end import SAMPLE_RATE, Waveform
from fl_jax.speech.features.log_mel import HOP

# transformers' own, for the keys that a config.json may leave out.
DEFAULTS: dict[str, Any] = {
    "adapter_attn_dim": None,
    "conv_bias": False,
    "do_stable_layer_norm": False,
    "feat_extract_activation": "gelu",
    "feat_extract_norm": "group",
    "feat_proj_layer_norm": True,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
}


class Wav2Vec2Model(PretrainedCtc):
    row_lengths = RowLengths(shortest=16, longest=2048, at_once_on_cpu=512, overlap=100)
    _stages_before_masks = 2  # It hears no spectrum, so the channels of its features stand for one.

    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        config = DEFAULTS | checkpoint.config
        if config["model_type"] == "wav2vec2":  # Only HuBERT reads this key.
            config["feat_proj_layer_norm"] = True
        require_choice("feat_extract_norm", config["feat_extract_norm"], ("group", "layer"))
        require_settings(config, add_adapter=False, conv_pos_batch_norm=False)
        require_settings(checkpoint.preprocessor, sampling_rate=SAMPLE_RATE, feature_size=1)
        # A softmax or a norm removes these biases, so their gradient is rounding error alone.
        self._never_trained = (".k_proj.bias",)
        if config["feat_extract_norm"] == "group":
            self._never_trained += ("feature_extractor.conv_layers.0.conv.bias",)
        network = Wav2Vec2(config)
        extractor = network.feature_extractor
        normalised = checkpoint.preprocessor.get("do_normalize", True)
        super().__init__(checkpoint, network, Waveform(extractor.stride, normalised), tuning)
        self._reach, self.attention_length = extractor.reach, 6 * config["hidden_size"]
        self._strides = config["conv_stride"]

    def _products_per_position(self, name: str) -> int:
        if found := re.fullmatch(r"feature_extractor\.conv_layers\.(\d+)\.conv\.weight", name):
            return math.prod(self._strides[int(found[1]) + 1 :])
        return name in self.matrices or name.endswith("weight_v")

    def _marks_of_features(self, batch: Batch) -> Array:
        stride = self.front_end.stride
        ends = jnp.arange(batch.features.shape[1] // stride) * stride + self._reach
        return ends[None] <= batch.frames[:, :1]

    def _extent_of_masks(self, batch: Batch) -> tuple[Array, int]:
        return self.real(batch).sum(axis=1), max(self.front_end.stride // HOP, 1)

    def _context(self, batch: Batch) -> Context:
        context = super()._context(batch)
        return context._replace(lengths=context.real.sum(axis=1))


class Wav2Vec2(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.feature_extractor = FeatureExtractor(config)
        self.feature_projection = FeatureProjection(config)
        self.encoder = Encoder(config)
        self.lm_head = Linear(config["hidden_size"], config["vocab_size"])

    def stages(self) -> list[Stage]:
        extractor, encoder = self.feature_extractor, self.encoder
        below = [Stage((extractor,), extractor, is_bulky=True)]
        below += [Stage((x,), x) for x in (self.feature_projection, encoder.pos_conv_embed)]
        blocks = [stage for block in encoder.layers for stage in block.stages()]
        norm = norm_stage(encoder.layer_norm)
        return [*below, *blocks, norm] if encoder.norm_first else [*below, norm, *blocks]


class FeatureExtractor(nnx.Module):
    def __init__(self, config: Config) -> None:
        count = len(config["conv_dim"])
        self.conv_layers = nnx.List([ConvolutionLayer(config, index) for index in range(count)])
        sizes, strides = config["conv_kernel"], config["conv_stride"]
        self.stride, self.reach = math.prod(strides), 1
        for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
            self.reach = (self.reach - 1) * stride + size

    def __call__(self, x: Array, context: Context) -> Array:
        """A position for every `stride` samples. Those that lack a whole `reach` are not real."""
        x = jnp.pad(x, [(0, 0), (0, max(self.reach - self.stride, 0)), (0, 0)])
        frames = context.frames
        for layer in self.conv_layers:
            frames = (frames - layer.conv.size) // layer.conv.stride + 1
            x = layer(x, frames)
        return x


class ConvolutionLayer(nnx.Module):
    def __init__(self, config: Config, index: int) -> None:
        inputs, outputs = [1, *config["conv_dim"]][index : index + 2]
        size, stride = config["conv_kernel"][index], config["conv_stride"][index]
        self.conv = Convolution(inputs, outputs, size, stride, bias=config["conv_bias"])
        self.over_time = config["feat_extract_norm"] == "group"
        self.layer_norm = None if self.over_time and index else Norm(outputs)
        self.activation = activation(config["feat_extract_activation"])

    def __call__(self, x: Array, frames: Array) -> Array:
        x = self.conv(x)
        if self.layer_norm is not None:
            x = self.layer_norm.over_time(x, frames) if self.over_time else self.layer_norm(x)
        return self.activation(x)


class FeatureProjection(nnx.Module):
    def __init__(self, config: Config) -> None:
        channels, has_norm = config["conv_dim"][-1], config["feat_proj_layer_norm"]
        self.layer_norm = Norm(channels, config["layer_norm_eps"]) if has_norm else None
        self.projection = Linear(channels, config["hidden_size"])

    def __call__(self, x: Array, context: Context) -> Array:
        return context.drop(self.projection(x if self.layer_norm is None else self.layer_norm(x)))


class Encoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.pos_conv_embed = Positions(config)
        self.layer_norm = Norm(config["hidden_size"], config["layer_norm_eps"])
        self.layers = nnx.List([Block(config) for _ in range(config["num_hidden_layers"])])
        self.norm_first = config["do_stable_layer_norm"]


class Positions(nnx.Module):
    """Adds a wide convolution of the input, which tells each position what lies around it."""

    def __init__(self, config: Config) -> None:
        self.conv = WeightNormedConvolution(config)
        self.activation = activation(config["feat_extract_activation"])

    def __call__(self, x: Array, context: Context) -> Array:
        x = jnp.where(context.real[..., None], x, 0)
        return x + self.activation(self.conv(x))


class WeightNormedConvolution(nnx.Module):
    """Each tap of the kernel is a direction, `weight_v`, times a length, `weight_g`."""

    def __init__(self, config: Config) -> None:
        width, size = config["hidden_size"], config["num_conv_pos_embeddings"]
        groups = config["num_conv_pos_embedding_groups"]
        self.weight_g, self.weight_v = weight(1, 1, size), weight(width, width // groups, size)
        self.bias = weight(width)

    def __call__(self, x: Array) -> Array:
        direction = self.weight_v[...]
        lengths = jnp.sqrt(jnp.square(direction).sum(axis=(0, 1), keepdims=True))
        kernel = direction * (self.weight_g[...] / lengths)
        y = grouped_convolution(x, kernel.T.astype(x.dtype))
        return y + along_channels(self.bias, y)


class Block(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, self.norm_first = config["hidden_size"], config["do_stable_layer_norm"]
        self.attention = Attention(width, config["num_attention_heads"], key_bias=True)
        self.layer_norm = Norm(width, config["layer_norm_eps"])
        self.feed_forward = FeedForward(width, config["intermediate_size"], config["hidden_act"])
        self.final_layer_norm = Norm(width, config["layer_norm_eps"])
        inner = config["adapter_attn_dim"] if self.norm_first else None
        self.adapter_layer = LanguageAdapter(width, inner) if inner else None

    def stages(self) -> list[Stage]:
        first, second, adapter = self.layer_norm, self.final_layer_norm, self.adapter_layer
        if self.norm_first:
            stages = [branch(self.attention, first), branch(self.feed_forward, second)]
            return [*stages, Stage((adapter,), adapter)] if adapter else stages
        attend, feed = branch(self.attention), branch(self.feed_forward)
        return [attend, norm_stage(first), feed, norm_stage(second)]


class LanguageAdapter(nnx.Module):
    """MMS has one in each block, with other weights for each language."""

    def __init__(self, width: int, inner: int) -> None:
        self.norm = Norm(width)
        self.linear_1 = Linear(width, inner)
        self.linear_2 = Linear(inner, width)

    def __call__(self, x: Array, context: Context) -> Array:
        return x + self.linear_2(nnx.relu(self.linear_1(self.norm(x))))
