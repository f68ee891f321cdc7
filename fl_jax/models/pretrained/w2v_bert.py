"""w2v-BERT: conformer blocks, an optional adapter that shortens their output, and a CTC head.

A block takes a step for each stack of log-mel frames, and the adapter turns several steps into one
position. `context.frames` counts log-mel frames, and `context.lengths` whole stacks.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from fl_jax.checks import require_count
from fl_jax.models.pretrained.attention import attend, by_head, head_width
from fl_jax.models.pretrained.checkpoint import Checkpoint, require_settings
from fl_jax.models.pretrained.conformer import GatedConvolution, Hidden, by_key, zeros_after
from fl_jax.models.pretrained.ctc_head import PretrainedCtc, head_inputs
from fl_jax.models.pretrained.layers import (
    Config,
    Context,
    Convolution,
    FeedForward,
    Linear,
    Norm,
    Stage,
    Table,
    branch,
    norm_stage,
)
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.products import product
from fl_jax.models.speech_model import RowLengths
from fl_jax.speech.batch import Batch
from fl_jax.speech.features.front_end import SAMPLE_RATE, position_count
from fl_jax.speech.features.kaldi_mel import KaldiMel

# transformers' own, for the keys that a config.json may leave out.
DEFAULTS: dict[str, Any] = {
    "adapter_act": "relu",
    "adapter_kernel_size": 3,
    "adapter_stride": 2,
    "add_adapter": False,
    "conv_depthwise_kernel_size": 31,
    "feature_projection_input_dim": 160,
    "hidden_act": "swish",
    "layer_norm_eps": 1e-5,
    "left_max_position_embeddings": 64,
    "num_adapter_layers": 1,
    "position_embeddings_type": "relative_key",
    "right_max_position_embeddings": 8,
    "use_intermediate_ffn_before_adapter": False,
}
_MOST_ADAPTER_LAYERS = 6


class W2vBertModel(PretrainedCtc):
    # The softmax removes this bias, so its gradient is rounding error alone.
    _never_trained = (".linear_k.bias",)

    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        features = {"num_mel_bins": 80, "stride": 2} | checkpoint.preprocessor
        self._stack = features["stride"]
        config = DEFAULTS | checkpoint.config | {"stack": self._stack}
        require_settings(features, sampling_rate=SAMPLE_RATE)
        require_settings(
            config,
            position_embeddings_type="relative_key",
            feature_projection_input_dim=self._stack * features["num_mel_bins"],
        )
        steps = 1
        if config["add_adapter"]:
            # With any other, transformers' convolutions and masks disagree on the lengths.
            require_settings(config, adapter_kernel_size=config["adapter_stride"] // 2 * 2 + 1)
            layers = config["num_adapter_layers"]
            require_count("num_adapter_layers", layers, least=0, most=_MOST_ADAPTER_LAYERS)
            steps = config["adapter_stride"] ** layers
        if tuning.fused_attention:
            raise ValueError("model.attention=cudnn cannot add its relative positions")
        front_end = KaldiMel(features["num_mel_bins"], self._stack * steps)
        super().__init__(checkpoint, W2vBert(config), front_end, tuning)
        self.row_lengths = RowLengths(*(-(-count // steps) for count in (16, 2048, 512, 100)))
        self._steps, self.attention_length = steps, 12 * config["hidden_size"] / steps

    def real(self, batch: Batch) -> Bool[Array, "rows positions"]:
        """A position needs a whole stack of frames."""
        return self._marks(batch) >= self._stack

    def _products_per_position(self, name: str) -> int:
        """The adapter counts as if it did not shorten, which is a few percent of the whole."""
        return self._steps if name in self.matrices or self._all_shapes[name].ndim == 3 else 0

    def _marks_of_features(self, batch: Batch) -> Array:
        """The frames in each position."""
        firsts = jnp.arange(0, batch.features.shape[1], self.front_end.stride)
        return jnp.clip(batch.frames[:, :1] - firsts[None], 0, self.front_end.stride)

    def _context(self, batch: Batch) -> Context:
        frames = self._marks(batch).sum(axis=1).astype(jnp.int32)
        return Context(frames, jnp.asarray(self.real(batch)), lengths=frames // self._stack)


class W2vBert(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.feature_projection = FeatureProjection(config)
        self.encoder = Encoder(config)
        last = FeedForward(config["hidden_size"], config["intermediate_size"], "relu", halved=True)
        self.intermediate_ffn = last if config["use_intermediate_ffn_before_adapter"] else None
        self.adapter = Adapter(config) if config["add_adapter"] else None
        self.lm_head = Linear(head_inputs(config), config["vocab_size"])

    def stages(self) -> list[Stage]:
        stages = [Stage((self.feature_projection,), self.feature_projection)]
        stages += [stage for block in self.encoder.layers for stage in block.stages()]
        if self.intermediate_ffn is not None:
            stages.append(branch(self.intermediate_ffn))
        return stages + (self.adapter.stages() if self.adapter else [])


class FeatureProjection(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.stacked = config["feature_projection_input_dim"]
        self.layer_norm = Norm(self.stacked, config["layer_norm_eps"])
        self.projection = Linear(self.stacked, config["hidden_size"])

    def __call__(self, x: Float[Array, "rows frames mels"], context: Context) -> Hidden:
        x = self.projection(self.layer_norm(x.reshape(len(x), -1, self.stacked)))
        return context.drop(zeros_after(context.lengths, x))


class Encoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.layers = nnx.List([Block(config) for _ in range(config["num_hidden_layers"])])


class Block(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.ffn1 = FeedForward(width, inner, config["hidden_act"], halved=True)
        self.ffn2 = FeedForward(width, inner, config["hidden_act"], halved=True)
        self.self_attn = SelfAttention(config, width, bool(config["position_embeddings_type"]))
        self.conv_module = ConvolutionModule(config)
        epsilon = config["layer_norm_eps"]
        self.ffn1_layer_norm, self.ffn2_layer_norm = Norm(width, epsilon), Norm(width, epsilon)
        self.self_attn_layer_norm = Norm(width, epsilon)
        self.final_layer_norm = Norm(width, epsilon)

    def stages(self) -> list[Stage]:
        return [
            branch(self.ffn1, self.ffn1_layer_norm),
            branch(self.self_attn, self.self_attn_layer_norm),
            branch(self.conv_module),
            branch(self.ffn2, self.ffn2_layer_norm),
            norm_stage(self.final_layer_norm),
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

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        queries, keys, values = (
            by_head(linear(x), self.heads)
            for linear in (self.linear_q, self.linear_k, self.linear_v)
        )
        bias = self._by_distance if self.distance_embedding else None
        return self.linear_out(attend((queries, keys, values), context.lengths, bias=bias))

    def _by_distance(self, queries: Hidden) -> Float[Array, "rows queries keys"]:
        assert self.distance_embedding is not None
        length = queries.shape[1]
        scores = product("rqc,dc->rqd", queries, self.distance_embedding.weight[...])
        # Past the table's ends, its last entries hold.
        scores = jnp.pad(scores, [(0, 0), (0, 0), (length, length)], mode="edge")
        return by_key(scores[..., self.behind + 1 : self.behind + 1 + 2 * length])


class ConvolutionModule(GatedConvolution):
    def __init__(self, config: Config) -> None:
        width, size = config["hidden_size"], config["conv_depthwise_kernel_size"]
        super().__init__(width, size, config["hidden_act"], bias=False, is_causal=True)
        epsilon = config["layer_norm_eps"]
        self.layer_norm, self.depthwise_layer_norm = Norm(width, epsilon), Norm(width, epsilon)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return self.convolved(self.layer_norm(x), context.lengths, self.depthwise_layer_norm)


class Adapter(nnx.Module):
    def __init__(self, config: Config) -> None:
        inputs, width = config["hidden_size"], head_inputs(config)
        self.proj = Linear(inputs, width) if inputs != width else None
        self.proj_layer_norm = Norm(width, config["layer_norm_eps"]) if inputs != width else None
        layers = range(config["num_adapter_layers"])
        self.layers = nnx.List([AdapterLayer(config, number) for number in layers])

    def stages(self) -> list[Stage]:
        stages = [stage for layer in self.layers for stage in layer.stages()]
        if (linear := self.proj) is None or (norm := self.proj_layer_norm) is None:
            return stages
        return [Stage((linear, norm), lambda x, _: norm(linear(x))), *stages]


class AdapterLayer(nnx.Module):
    """Both its attention and the path around that begin with a convolution that shortens."""

    def __init__(self, config: Config, number: int) -> None:
        self.stride, self.stack = config["adapter_stride"], config["stack"]
        self.shortened_by = self.stride**number  # Its input, by the layers before it.
        width, epsilon = head_inputs(config), config["layer_norm_eps"]
        size = config["adapter_kernel_size"]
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
        return [Stage(shortening, self._shorten), branch(self.ffn, self.ffn_layer_norm)]

    def _shorten(self, x: Hidden, context: Context) -> Hidden:
        # A last stack that lacks frames is hidden from attention, but in transformers these
        # convolutions read its step. They read no further, as for a clip alone.
        readable = position_count(context.frames, self.stack * self.shortened_by)
        lengths = position_count(context.lengths, self.shortened_by * self.stride)

        def shortened(norm: Norm, convolution: Convolution) -> Hidden:
            return jax.nn.glu(convolution(zeros_after(readable, norm(x))))

        around = shortened(self.residual_layer_norm, self.residual_conv)
        heard = shortened(self.self_attn_layer_norm, self.self_attn_conv)
        return around + context.drop(self.self_attn(heard, context._replace(lengths=lengths)))
