"""Conformer blocks, an optional adapter that shortens their output, and a CTC head.

A block takes a step for each stack of log-mel frames, and the adapter turns several steps into one
position. So that any stage can be cached, all stages pass on [rows, positions, steps × width].
`context.frames` counts log-mel frames. `config` is the checkpoint's.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fl_jax.models.pretrained.attention import attend, by_head, head_width
from fl_jax.models.pretrained.ctc_head import head_inputs
from fl_jax.models.pretrained.layers import (
    Context,
    Convolution,
    FeedForward,
    Linear,
    Norm,
    Stage,
    Table,
    activation,
    norm_stage,
    weight,
)
from fl_jax.models.products import product
from fl_jax.speech.features.front_end import position_count

Config = Mapping[str, Any]
Hidden = Float[Array, "rows steps width"]


def steps_per_position(config: Config) -> int:
    return config["adapter_stride"] ** config["num_adapter_layers"] if config["add_adapter"] else 1


class W2vBert(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.width, self.steps = config["hidden_size"], steps_per_position(config)
        self.feature_projection = FeatureProjection(config)
        self.encoder = Encoder(config)
        has_feed_forward = config["use_intermediate_ffn_before_adapter"]
        inner = config["intermediate_size"]
        self.intermediate_ffn = FeedForward(self.width, inner, "relu") if has_feed_forward else None
        self.adapter = Adapter(config) if config["add_adapter"] else None
        self.lm_head = Linear(head_inputs(config), config["vocab_size"])

    def stages(self) -> list[Stage]:
        projection = self.feature_projection
        last = self.intermediate_ffn
        wide = self.steps * self.width
        stages = [Stage((projection,), projection, wide)]
        stages += [stage for block in self.encoder.layers for stage in block.stages()]
        if last is not None:
            stages.append(_branch((last,), lambda x, _: last(x) / 2, self.width, self.steps))
        return stages + (self.adapter.stages() if self.adapter else [])


class FeatureProjection(nnx.Module):
    def __init__(self, config: Config) -> None:
        stacked, self.stack = config["feature_projection_input_dim"], config["stack"]
        self.layer_norm = Norm(stacked, config["layer_norm_eps"])
        self.projection = Linear(stacked, config["hidden_size"])

    def __call__(self, x: Float[Array, "rows frames mels"], context: Context) -> Array:
        x = self.projection(self.layer_norm(x.reshape(len(x), -1, self.stack * x.shape[2])))
        x = _zeros_after(context.frames // self.stack, x)
        return context.drop(x.reshape(*context.real.shape, -1))


class Encoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.layers = nnx.List([Block(config) for _ in range(config["num_hidden_layers"])])


class Block(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.width = width = config["hidden_size"]
        self.steps, self.stack = steps_per_position(config), config["stack"]
        self.ffn1, self.ffn2 = (
            FeedForward(width, config["intermediate_size"], config["hidden_act"]) for _ in range(2)
        )
        self.self_attn = SelfAttention(config, width, bool(config["position_embeddings_type"]))
        self.conv_module = ConvolutionModule(config)
        epsilon = config["layer_norm_eps"]
        self.ffn1_layer_norm, self.ffn2_layer_norm = Norm(width, epsilon), Norm(width, epsilon)
        self.self_attn_layer_norm = Norm(width, epsilon)
        self.final_layer_norm = Norm(width, epsilon)

    def stages(self) -> list[Stage]:
        def half_step(norm: Norm, feed_forward: FeedForward) -> Stage:
            return _branch((norm, feed_forward), lambda x, _: feed_forward(norm(x)) / 2, *size)

        def attend(x: Hidden, frames: Array) -> Hidden:
            return self.self_attn(self.self_attn_layer_norm(x), frames // self.stack)

        def convolve(x: Hidden, frames: Array) -> Hidden:
            return self.conv_module(x, frames // self.stack)

        size = self.width, self.steps
        return [
            half_step(self.ffn1_layer_norm, self.ffn1),
            _branch((self.self_attn_layer_norm, self.self_attn), attend, *size),
            _branch((self.conv_module,), convolve, *size),
            half_step(self.ffn2_layer_norm, self.ffn2),
            _for_each_step(norm_stage(self.final_layer_norm), *size),
        ]


class SelfAttention(nnx.Module):
    """If it `is_relative`, a key also gets a vector for its distance from the query."""

    def __init__(self, config: Config, width: int, is_relative: bool) -> None:
        self.heads = config["num_attention_heads"]
        self.linear_q, self.linear_k = Linear(width, width), Linear(width, width)
        self.linear_v, self.linear_out = Linear(width, width), Linear(width, width)
        self.behind = config["left_max_position_embeddings"]
        self.ahead = config["right_max_position_embeddings"]
        distances = Table(self.behind + 1 + self.ahead, head_width(width, self.heads))
        self.distance_embedding = distances if is_relative else None

    def __call__(self, x: Hidden, lengths: Int[Array, " rows"]) -> Hidden:
        queries, keys, values = (
            by_head(linear(x), self.heads)
            for linear in (self.linear_q, self.linear_k, self.linear_v)
        )
        bias = self._by_distance if self.distance_embedding else None
        return self.linear_out(attend((queries, keys, values), lengths, bias=bias))

    def _by_distance(self, queries: Hidden) -> Float[Array, "rows queries keys"]:
        """By slicing alone. The gradient of a gather would be a scatter, which is slow."""
        assert self.distance_embedding is not None
        rows, length, _ = queries.shape
        scores = product("rqc,dc->rqd", queries, self.distance_embedding.weight[...])
        # Distances from 1 − length to length. Past the table's ends, its last entries hold.
        scores = jnp.pad(scores, [(0, 0), (0, 0), (length, length)], mode="edge")
        scores = scores[..., self.behind + 1 : self.behind + 1 + 2 * length]
        # In rows that are one shorter, each query's scores begin one distance earlier.
        flat = scores.reshape(rows, -1)[:, length - 1 : -1]
        return flat.reshape(rows, length, 2 * length - 1)[..., :length]


class ConvolutionModule(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, epsilon = config["hidden_size"], config["layer_norm_eps"]
        self.layer_norm, self.depthwise_layer_norm = Norm(width, epsilon), Norm(width, epsilon)
        self.pointwise_conv1 = Convolution(width, 2 * width, 1, 1, bias=False)
        self.depthwise_conv = CausalDepthwise(width, config["conv_depthwise_kernel_size"])
        self.pointwise_conv2 = Convolution(width, width, 1, 1, bias=False)
        self.activation = activation(config["hidden_act"])

    def __call__(self, x: Hidden, lengths: Int[Array, " rows"]) -> Hidden:
        x = jax.nn.glu(self.pointwise_conv1(_zeros_after(lengths, self.layer_norm(x))))
        x = self.activation(self.depthwise_layer_norm(self.depthwise_conv(x)))
        return self.pointwise_conv2(x)


class CausalDepthwise(nnx.Module):
    """Each channel is convolved alone, with the steps up to its own."""

    def __init__(self, width: int, size: int) -> None:
        self.weight = weight(width, 1, size)

    def __call__(self, x: Hidden) -> Hidden:
        taps, length = self.weight[...].T, x.shape[1]
        padded = jnp.pad(x, [(0, 0), (len(taps) - 1, 0), (0, 0)])
        terms = [padded[:, first : first + length] * tap[None] for first, tap in enumerate(taps)]
        return sum(terms[1:], terms[0]).astype(x.dtype)


class Adapter(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.inputs, self.width = config["hidden_size"], head_inputs(config)
        self.steps, is_projected = steps_per_position(config), self.inputs != self.width
        self.proj = Linear(self.inputs, self.width) if is_projected else None
        self.proj_layer_norm = Norm(self.width, config["layer_norm_eps"]) if is_projected else None
        self.layers = nnx.List(
            [AdapterLayer(config, n) for n in range(config["num_adapter_layers"])]
        )

    def stages(self) -> list[Stage]:
        stages = [stage for layer in self.layers for stage in layer.stages()]
        if (linear := self.proj) is None or (norm := self.proj_layer_norm) is None:
            return stages
        project = Stage((linear, norm), lambda x, _: norm(linear(x)), self.width)
        return [_for_each_step(project, self.inputs, self.steps), *stages]


class AdapterLayer(nnx.Module):
    """Both its attention and the path around that begin with a convolution that shortens."""

    def __init__(self, config: Config, number: int) -> None:
        self.width = width = head_inputs(config)
        self.stride, self.stack = config["adapter_stride"], config["stack"]
        self.shortened_by = self.stride**number  # Its input, by the layers before it.
        self.steps = steps_per_position(config) // self.shortened_by // self.stride
        size, epsilon = config["adapter_kernel_size"], config["layer_norm_eps"]
        self.residual_conv, self.self_attn_conv = (
            Convolution(width, 2 * width, size, self.stride, bias=True, padding=size // 2)
            for _ in range(2)
        )
        self.residual_layer_norm = Norm(width, epsilon)
        self.self_attn_layer_norm = Norm(width, epsilon)
        self.self_attn = SelfAttention(config, width, is_relative=False)
        self.ffn_layer_norm = Norm(width, epsilon)
        self.ffn = FeedForward(width, config["intermediate_size"], config["adapter_act"])

    def stages(self) -> list[Stage]:
        norms = self.residual_layer_norm, self.self_attn_layer_norm
        shortening = (*norms, self.residual_conv, self.self_attn_conv, self.self_attn)
        norm, ffn = self.ffn_layer_norm, self.ffn
        return [
            Stage(shortening, self._shorten, self.steps * self.width),
            _branch((norm, ffn), lambda x, _: ffn(norm(x)), self.width, self.steps),
        ]

    def _shorten(self, x: Array, context: Context) -> Array:
        # A last stack that lacks frames is hidden from attention, but in transformers these
        # convolutions read its step. They read no further, as for a clip alone.
        readable = position_count(context.frames, self.stack * self.shortened_by)
        lengths = position_count(context.frames // self.stack, self.shortened_by * self.stride)

        def shortened(norm: Norm, convolution: Convolution) -> Hidden:
            steps = norm(x.reshape(len(x), -1, self.width))
            return jax.nn.glu(convolution(_zeros_after(readable, steps)))

        around = shortened(self.residual_layer_norm, self.residual_conv)
        attended = self.self_attn(
            shortened(self.self_attn_layer_norm, self.self_attn_conv), lengths
        )
        shape = (*x.shape[:2], -1)
        return around.reshape(shape) + context.drop(attended.reshape(shape))


def _branch(
    modules: tuple[nnx.Module, ...],
    apply: Callable[[Hidden, Array], Hidden],
    width: int,
    steps: int,
) -> Stage:
    """It adds to its input what `apply` makes of the steps and the rows' frames."""

    def add(x: Array, context: Context) -> Array:
        y = apply(x.reshape(len(x), -1, width), context.frames)
        return x + context.drop(y.reshape(x.shape))

    return Stage(modules, add, steps * width)


def _for_each_step(stage: Stage, inputs: int, steps: int) -> Stage:
    def apply(x: Array, context: Context) -> Array:
        return stage.apply(x.reshape(len(x), -1, inputs), context).reshape(*x.shape[:2], -1)

    return stage._replace(apply=apply, width=steps * stage.width)


def _zeros_after(lengths: Int[Array, " rows"], x: Hidden) -> Hidden:
    return jnp.where(jnp.arange(x.shape[1])[None, :, None] < lengths[:, None, None], x, 0)
