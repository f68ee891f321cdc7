"""Whisper as a `SpeechModel`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fl_jax.errors import UsageError
from fl_jax.models.pretrained.checkpoint import GENERATION, Checkpoint, understood
from fl_jax.models.pretrained.layers import Context
from fl_jax.models.pretrained.pretrained_model import PretrainedModel, Tuning, Weights
from fl_jax.models.pretrained.tokenizer_files import whisper_pieces
from fl_jax.models.pretrained.whisper.generation import Sound, greedy, kind_of_sound
from fl_jax.models.pretrained.whisper.network import Whisper
from fl_jax.models.pretrained.whisper.rules import DETECT, Rules
from fl_jax.models.speech_model import RowLengths
from fl_jax.performance import traced_performance
from fl_jax.speech.batch import NO_LABEL, Batch, Timeline
from fl_jax.speech.draws import Seeds, derive
from fl_jax.speech.features.whisper_mel import WhisperMel
from fl_jax.speech.vocabularies import WhisperPieces

# transformers' own, for the keys that a config.json may leave out.
DEFAULTS: dict[str, Any] = {
    "tie_word_embeddings": True,
    "activation_function": "gelu",
    "num_mel_bins": 80,
}
_READ_THE_AUDIO = ("encoder_attn.k_proj.weight", "encoder_attn.v_proj.weight")


class WhisperModel(PretrainedModel):
    _never_trained = ("encoder.embed_positions.weight",)  # Sinusoids.

    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        config = DEFAULTS | checkpoint.config
        positions = config["max_source_positions"]
        front_end = WhisperMel(config["num_mel_bins"], window=2 * positions)
        super().__init__(checkpoint, Whisper(config), front_end, tuning)
        self.rules = Rules.of(config | checkpoint.document(GENERATION))
        self.attention_length = 6 * config["d_model"]
        self.most_seconds = front_end.window / front_end.frames_per_second
        self.row_lengths = RowLengths(positions, positions, at_once_on_cpu=positions)

    @functools.cached_property
    def tokenizer(self) -> WhisperPieces:  # type: ignore[override]
        with understood(self.checkpoint):
            pieces, rules = whisper_pieces(self.checkpoint), self.rules
            return WhisperPieces(pieces, rules.end, rules.never, rules.never_first)

    @property
    def made_from(self) -> object:
        return super().made_from, self.rules

    def can_learn(self, targets: np.ndarray, positions: int) -> bool:
        return len(targets) <= min(self.rules.positions - len(self.rules.prompt), positions)

    def logits(
        self, params: Weights, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows labels tokens"]:
        """For each label, given the prompt and the labels before it."""
        if DETECT in self.rules.prompt:
            raise UsageError("Whisper needs the language to train on: set pretrained.language.")
        prompt = np.array(self.rules.prompt)
        text = jnp.where(batch.labels == NO_LABEL, self.rules.end, batch.labels)
        tokens = jnp.concatenate([jnp.tile(prompt, (len(text), 1)), text[:, :-1]], axis=1)
        return self._after(tokens, len(prompt) - 1, params, batch, key)

    def loss(
        self, params: Weights, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        """The mean over utterances of the cross-entropy of all their tokens, but the prompt's."""
        each = optax.softmax_cross_entropy_with_integer_labels(
            self.logits(params, batch, key), jnp.maximum(batch.labels, 0)
        )
        total = jnp.where(batch.labels == NO_LABEL, 0, each).sum()
        metrics = {"unaligned": jnp.int32(0), "frames": batch.frames.sum()}
        return total / jnp.maximum(jnp.count_nonzero(batch.frames), 1), metrics

    def language_logits(self, params: Weights, batch: Batch) -> Float[Array, "rows languages"]:
        starts = jnp.full((len(batch.frames), 1), self.rules.prompt[0])
        return self._after(starts, 0, params, batch, None)[:, 0, np.array(self.rules.languages)]

    def best_tokens(self, params: Weights, batch: Batch) -> Int[Array, "rows length"]:
        network, sound = self._network(params), self._marks(batch)
        audio, context = self._encode(network, batch, None), Context(batch.frames[:, 0], sound > 0)
        return greedy(network, self.rules, audio, context, sound[:, 0] == Sound.STEADY.value)

    def transcript(self, best_tokens: np.ndarray) -> str:
        return self.tokenizer.decode(best_tokens.tolist())

    def _after(
        self, tokens: Array, first: int, params: Weights, batch: Batch, key: PRNGKeyArray | None
    ) -> Float[Array, "rows length tokens"]:
        """The logits of what follows each token, from the `first` on."""
        network, context = self._network(params), self._context(batch)
        audio, blocks = self._encode(network, batch, key), network.decoder.layers
        if key is not None and self._tuning.dropout:
            own = Seeds.of(key, Timeline.of(batch, self.front_end.stride)).augment
            seeds = derive(own, jnp.arange(tokens.shape[1])[None])
            context = context._replace(dropout=self._tuning.dropout, seeds=seeds)

        def apply(block: Any, x: Array, number: Array) -> Array:
            return block(x, audio, context.child(number))

        x = network.decoder.embed(tokens, 0, audio.dtype)
        if traced_performance().loop_over_like_blocks:
            x = self._in_loops(network, "decoder", range(len(blocks)), apply, x)
        else:
            for number, block in enumerate(blocks):
                x = self._rematerialised(block, audio, context.child(number))(x)
        return network.logits(x[:, first:])

    def _products_per_position(self, name: str) -> int:
        """Without the products that follow the text's length, which is far below the audio's."""
        is_on_audio = name.startswith("encoder.") or name.endswith(_READ_THE_AUDIO)
        return is_on_audio and name in self.matrices

    def _marks_of_features(self, batch: Batch) -> Array:
        """Each real position has its window's `Sound`."""
        real = Timeline.of(batch, self.front_end.stride).real
        return real * kind_of_sound(batch.features)[:, None]
