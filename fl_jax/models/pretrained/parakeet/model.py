"""Parakeet as a `SpeechModel`, with each of its heads."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from fl_jax.checks import require_choice, require_count
from fl_jax.models.pretrained.checkpoint import Checkpoint, require_settings, understood
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.pretrained.layers import Config, Context, Linear, Pointwise, Stage
from fl_jax.models.pretrained.parakeet.encoder import KERNEL, STRIDE, FastConformer
from fl_jax.models.pretrained.parakeet.predictor import Joint, Predictor
from fl_jax.models.pretrained.pretrained_model import PretrainedModel, Tuning, Weights
from fl_jax.models.pretrained.tokenizer_files import word_pieces
from fl_jax.models.speech_model import RowLengths, mean_loss, softened
from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.decoding.transducer_search import greedy
from fl_jax.speech.features.nemo_mel import NemoMel
from fl_jax.speech.transducer import require_durations, transducer_loss
from fl_jax.speech.vocabularies import WordPieces

# transformers' own, for the keys that a config.json may leave out.
ENCODER_DEFAULTS: dict[str, Any] = {
    "attention_bias": True,
    "conv_kernel_size": 9,
    "convolution_bias": True,
    "hidden_act": "silu",
    "num_mel_bins": 80,
    "scale_input": True,
    "subsampler_hidden_act": "relu",
    "subsampling_conv_channels": 256,
    "subsampling_factor": 8,
}
TRANSDUCER_DEFAULTS: dict[str, Any] = {
    "blank_token_id": 8192,
    "decoder_hidden_size": 640,
    "durations": [0, 1, 2, 3, 4],
    "hidden_act": "relu",
    "max_symbols_per_step": 10,
    "num_decoder_layers": 2,
}
_MOST_SYMBOLS, _MOST_LSTM_LAYERS = 100, 16


class Parakeet(PretrainedModel):
    """All but the head."""

    # The softmax removes that bias, so its gradient is rounding error alone.
    _never_trained = (".k_proj.bias", ".running_mean", ".running_var")
    row_lengths = RowLengths(shortest=16, longest=512, at_once_on_cpu=512, overlap=25)
    labels_per_second = 7

    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        config = ENCODER_DEFAULTS | checkpoint.encoder_config
        require_settings(
            config, subsampling_conv_kernel_size=KERNEL, subsampling_conv_stride=STRIDE
        )
        require_choice("subsampling_factor", config["subsampling_factor"], (2, 4, 8, 16))
        if config["conv_kernel_size"] % 2 == 0:
            raise ValueError("its `conv_kernel_size` is even")
        if tuning.fused_attention:
            raise ValueError("model.attention=cudnn cannot add its relative positions")
        front_end = NemoMel(config["num_mel_bins"], config["subsampling_factor"])
        require_settings(checkpoint.preprocessor, **front_end.settings)
        self.attention_length = 8 * config["hidden_size"]
        super().__init__(checkpoint, self._with_head(config, checkpoint.config), front_end, tuning)

    def _with_head(self, encoder: Config, config: Config) -> nnx.Module:
        raise NotImplementedError

    def _products_per_position(self, name: str) -> int:
        """Without the convolutions that shorten, which are a hundredth of the whole."""
        return name in self._factors and not name.startswith(("decoder.", "joint."))

    def _marks_of_features(self, batch: Batch) -> Array:
        return Timeline.of(batch, self.front_end.stride).real

    def _context(self, batch: Batch) -> Context:
        context = super()._context(batch)
        return context._replace(lengths=context.real.sum(axis=1))


class ParakeetCtc(Parakeet, PretrainedCtc):
    head = "ctc_head"

    @functools.cached_property
    def tokenizer(self) -> WordPieces:  # type: ignore[override]
        with understood(self.checkpoint):
            config = self.checkpoint.config
            return word_pieces(self.checkpoint, config.get("pad_token_id", 1024))

    def _with_head(self, encoder: Config, config: Config) -> nnx.Module:
        return CtcNetwork(encoder, config)


class ParakeetTransducer(Parakeet):
    """TDT (arXiv:2304.06795) or, without durations, RNN-T (arXiv:1211.3711)."""

    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        config = TRANSDUCER_DEFAULTS | checkpoint.config
        is_timed = config["model_type"] == "parakeet_tdt"
        self._durations = require_durations(config["durations"]) if is_timed else ()
        self._blank, self._most_symbols = config["blank_token_id"], config["max_symbols_per_step"]
        require_count("max_symbols_per_step", self._most_symbols, most=_MOST_SYMBOLS)
        require_count("num_decoder_layers", config["num_decoder_layers"], most=_MOST_LSTM_LAYERS)
        require_count("blank_token_id", self._blank, least=0, most=config["vocab_size"] - 1)
        super().__init__(checkpoint, tuning)
        head = "joint.head.weight"
        self.joint_operations = 2 * self._passes(head) * self.weight_shapes[head].size

    @functools.cached_property
    def tokenizer(self) -> WordPieces:  # type: ignore[override]
        with understood(self.checkpoint):
            return word_pieces(self.checkpoint, self._blank)

    def can_learn(self, targets: np.ndarray, positions: int) -> bool:
        """It could write more, but nobody speaks so fast."""
        return len(targets) <= positions * self._most_symbols

    def loss(
        self, params: Weights, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Array, dict[str, Array]]:
        network, labels = self._network(params), jnp.asarray(batch.labels)
        heard = network.encoder_projector(self._encode(network, batch, key))
        before = jnp.pad(labels, [(0, 0), (1, 0)], constant_values=-1)
        said, _ = network.decoder(jnp.where(before < 0, self._blank, before))

        def joint(position: Array) -> Array:
            return softened(self, network.joint(position[:, None], said), self._blank)

        lengths = self.real(batch).sum(axis=1)
        each = transducer_loss(heard, lengths, labels, self._blank, self._durations, joint)
        return mean_loss(*each, batch)

    def best_tokens(self, params: Weights, batch: Batch) -> Int[Array, "rows positions symbols"]:
        network = self._network(params)
        return greedy(
            network.encoder_projector(self._encode(network, batch, None)),
            self.real(batch).sum(axis=1),
            predict=network.decoder,
            joint=network.joint,
            blank=self._blank,
            durations=self._durations,
            most_symbols=self._most_symbols,
        )

    def transcript(self, best_tokens: np.ndarray) -> str:
        return self.tokenizer.decode(best_tokens[best_tokens != self._blank].tolist())

    def _with_head(self, encoder: Config, config: Config) -> nnx.Module:
        own = {**TRANSDUCER_DEFAULTS, **config, "durations": self._durations}
        return TransducerNetwork(encoder, own)


class CtcNetwork(nnx.Module):
    def __init__(self, encoder: Config, config: Config) -> None:
        self.encoder = FastConformer(encoder)
        self.ctc_head = Pointwise(encoder["hidden_size"], config["vocab_size"])

    def stages(self) -> list[Stage]:
        return self.encoder.stages()


class TransducerNetwork(nnx.Module):
    def __init__(self, encoder: Config, config: Config) -> None:
        self.encoder = FastConformer(encoder)
        self.encoder_projector = Linear(encoder["hidden_size"], config["decoder_hidden_size"])
        self.decoder, self.joint = Predictor(config), Joint(config)

    def stages(self) -> list[Stage]:
        return self.encoder.stages()
