"""An encoder of log-mels, and a decoder of text."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fl_jax.models.pretrained.attention import Attention, Memory
from fl_jax.models.pretrained.layers import (
    Config,
    Context,
    Convolution,
    Linear,
    Norm,
    Stage,
    Table,
    activation,
    norm_stage,
)


class Whisper(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.encoder, self.decoder = Encoder(config), Decoder(config)
        width, tokens = config["d_model"], config["vocab_size"]
        self.proj_out = None if config["tie_word_embeddings"] else Linear(width, tokens, bias=False)

    def stages(self) -> list[Stage]:
        encoder = self.encoder
        embed = Stage((encoder.conv1, encoder.conv2, encoder.embed_positions), encoder.embed)
        blocks = [stage for block in encoder.layers for stage in block.stages()]
        return [embed, *blocks, norm_stage(encoder.layer_norm)]

    def logits(self, x: Float[Array, "... width"]) -> Float[Array, "... tokens"]:
        """From the output of the decoder's last block."""
        x = self.decoder.layer_norm(x)
        if self.proj_out is not None:
            return self.proj_out(x).astype(jnp.float32)
        embedding = self.decoder.embed_tokens.weight[...].astype(x.dtype)
        return jnp.inner(x, embedding, preferred_element_type=jnp.float32)


class Encoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        width = config["d_model"]
        self.conv1 = Convolution(config["num_mel_bins"], width, 3, 1, bias=True, padding=1)
        self.conv2 = Convolution(width, width, 3, 2, bias=True, padding=1)
        self.embed_positions = Table(config["max_source_positions"], width)
        self.layers = nnx.List([Block(config, "encoder") for _ in range(config["encoder_layers"])])
        self.layer_norm = Norm(width)

    def embed(self, x: Array, context: Context) -> Array:
        gelu = activation("gelu")
        x = gelu(self.conv2(gelu(self.conv1(x))))
        return x + self.embed_positions.weight[...][None].astype(x.dtype)


class Decoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        width, blocks = config["d_model"], config["decoder_layers"]
        self.embed_tokens = Table(config["vocab_size"], width)
        self.embed_positions = Table(config["max_target_positions"], width)
        self.layers = nnx.List([DecoderBlock(config) for _ in range(blocks)])
        self.layer_norm = Norm(width)

    def embed(self, tokens: Int[Array, "rows length"], first: Array | int, dtype: Any) -> Array:
        """`first` is the position of the first token."""
        positions = self.embed_positions.weight[...][first + jnp.arange(tokens.shape[1])]
        return (self.embed_tokens.weight[...][tokens] + positions[None]).astype(dtype)


class Block(nnx.Module):
    def __init__(self, config: Config, side: str) -> None:
        width, inner = config["d_model"], config[f"{side}_ffn_dim"]
        self.self_attn = Attention(width, config[f"{side}_attention_heads"], key_bias=False)
        self.self_attn_layer_norm, self.final_layer_norm = Norm(width), Norm(width)
        self.fc1, self.fc2 = Linear(width, inner), Linear(inner, width)
        self.activation = activation(config["activation_function"])

    def stages(self) -> list[Stage]:
        return [
            Stage((self.self_attn_layer_norm, self.self_attn), self.attend),
            Stage((self.final_layer_norm, self.fc1, self.fc2), self.feed),
        ]

    def attend(self, x: Array, context: Context, *, is_causal: bool = False) -> Array:
        attended = self.self_attn(self.self_attn_layer_norm(x), context, is_causal=is_causal)
        return x + context.drop(attended)

    def feed(self, x: Array, context: Context) -> Array:
        return x + context.drop(self.fc2(self.activation(self.fc1(self.final_layer_norm(x)))))


class DecoderBlock(Block):
    def __init__(self, config: Config) -> None:
        super().__init__(config, "decoder")
        width = config["d_model"]
        self.encoder_attn = Attention(width, config["decoder_attention_heads"], key_bias=False)
        self.encoder_attn_layer_norm = Norm(width)

    def __call__(self, x: Array, audio: Array, context: Context) -> Array:
        """Every token at once, each seeing those before it."""
        x = self.attend(x, context.child(0), is_causal=True)
        return self._after_attending(x, self.encoder_attn.memory(audio), context)

    def step(
        self, x: Array, position: Array, past: Memory, audio: Memory, context: Context
    ) -> tuple[Array, Memory]:
        """One token, whose key and value join `past`."""
        y = self.self_attn_layer_norm(x)
        past = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, position, axis=2),
            past,
            self.self_attn.memory(y),
        )
        x += self.self_attn(y, context._replace(lengths=jnp.full(len(x), position + 1)), past)
        return self._after_attending(x, audio, context), past

    def _after_attending(self, x: Array, audio: Memory, context: Context) -> Array:
        attended = self.encoder_attn(self.encoder_attn_layer_norm(x), context, audio)
        return self.feed(x + context.child(1).drop(attended), context.child(2))
