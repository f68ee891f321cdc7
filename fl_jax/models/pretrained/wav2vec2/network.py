"""Convolutions over raw audio, a transformer, and a CTC head. `config` is the checkpoint's."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from fl_jax.models.pretrained.attention import Attention
from fl_jax.models.pretrained.layers import (
    Context,
    Convolution,
    FeedForward,
    Linear,
    Norm,
    Stage,
    activation,
    along_channels,
    norm_stage,
    weight,
)
from fl_jax.models.pretrained.wav2vec2.grouped_convolution import grouped_convolution

Config = Mapping[str, Any]


class Wav2Vec2(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.feature_extractor = FeatureExtractor(config)
        self.feature_projection = FeatureProjection(config)
        self.encoder = Encoder(config)
        self.lm_head = Linear(config["hidden_size"], config["vocab_size"])

    def stages(self) -> list[Stage]:
        extractor, projection = self.feature_extractor, self.feature_projection
        return [
            Stage((extractor,), extractor, projection.projection.weight.shape[1], is_bulky=True),
            Stage((projection,), projection, projection.projection.weight.shape[0]),
            *self.encoder.stages(),
        ]


class FeatureExtractor(nnx.Module):
    def __init__(self, config: Config) -> None:
        count = len(config["conv_dim"])
        self.conv_layers = nnx.List([ConvolutionLayer(config, index) for index in range(count)])
        self.stride = math.prod(config["conv_stride"])
        self.reach = 1
        for size, stride in zip(
            config["conv_kernel"][::-1], config["conv_stride"][::-1], strict=True
        ):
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
        self.width, self.norm_first = config["hidden_size"], config["do_stable_layer_norm"]

    def stages(self) -> list[Stage]:
        positions = Stage((self.pos_conv_embed,), self.pos_conv_embed, self.width)
        blocks = [stage for block in self.layers for stage in block.stages()]
        if self.norm_first:
            return [positions, *blocks, norm_stage(self.layer_norm)]
        return [positions, norm_stage(self.layer_norm), *blocks]


class Positions(nnx.Module):
    """Adds a wide convolution of the input, which tells each position what lies around it."""

    def __init__(self, config: Config) -> None:
        self.conv = WeightNormedConvolution(
            config["hidden_size"],
            config["num_conv_pos_embeddings"],
            config["num_conv_pos_embedding_groups"],
        )
        self.activation = activation(config["feat_extract_activation"])

    def __call__(self, x: Array, context: Context) -> Array:
        x = jnp.where(context.real[..., None], x, 0)
        return x + self.activation(self.conv(x))


class WeightNormedConvolution(nnx.Module):
    """Each tap of the kernel is a direction, `weight_v`, times a length, `weight_g`."""

    def __init__(self, width: int, size: int, groups: int) -> None:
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
        self.width, self.norm_first = config["hidden_size"], config["do_stable_layer_norm"]
        self.attention = Attention(self.width, config["num_attention_heads"], key_bias=True)
        self.layer_norm = Norm(self.width, config["layer_norm_eps"])
        self.feed_forward = FeedForward(
            self.width, config["intermediate_size"], config["hidden_act"]
        )
        self.final_layer_norm = Norm(self.width, config["layer_norm_eps"])
        inner = config["adapter_attn_dim"] if self.norm_first else None
        self.adapter_layer = LanguageAdapter(self.width, inner) if inner else None

    def stages(self) -> list[Stage]:
        if self.norm_first:
            adapter = self.adapter_layer
            return [
                Stage((self.layer_norm, self.attention), self._attend, self.width),
                Stage((self.final_layer_norm, self.feed_forward), self._feed, self.width),
                *([Stage((adapter,), adapter, self.width)] if adapter else []),
            ]
        return [
            Stage((self.attention,), self._attend, self.width),
            norm_stage(self.layer_norm),
            Stage((self.feed_forward,), self._feed, self.width),
            norm_stage(self.final_layer_norm),
        ]

    def _attend(self, x: Array, context: Context) -> Array:
        y = self.layer_norm(x) if self.norm_first else x
        attended = self.attention(y, self.attention.memory(y), context, context.real.sum(axis=1))
        return x + context.drop(attended)

    def _feed(self, x: Array, context: Context) -> Array:
        y = self.final_layer_norm(x) if self.norm_first else x
        return x + context.drop(self.feed_forward(y))


class LanguageAdapter(nnx.Module):
    """MMS has one in each block, with other weights for each language."""

    def __init__(self, width: int, inner: int) -> None:
        self.norm = Norm(width)
        self.linear_1 = Linear(width, inner)
        self.linear_2 = Linear(inner, width)

    def __call__(self, x: Array, context: Context) -> Array:
        return x + self.linear_2(nnx.relu(self.linear_1(self.norm(x))))
