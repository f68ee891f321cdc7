"""wav2vec2 or HuBERT as a `SpeechModel`."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from fl_jax.checks import require_choice
from fl_jax.errors import UsageError
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.pretrained.checkpoint import CONFIG, TOKENIZER_FILES, Checkpoint
from fl_jax.models.pretrained.pretrained_model import PretrainedModel, Tuning, Weights
from fl_jax.models.pretrained.wav2vec2.network import Wav2Vec2
from fl_jax.models.speech_model import RowLengths
from fl_jax.speech.batch import Batch
from fl_jax.speech.front_end import SAMPLE_RATE
from fl_jax.speech.vocabularies import CtcVocabulary
from fl_jax.speech.waveform import Waveform

HEAD, _HEAD_BIAS = "lm_head.weight", "lm_head.bias"

# transformers' own, for the keys that a config.json may leave out.
_DEFAULTS: dict[str, Any] = {
    "conv_bias": False,
    "do_stable_layer_norm": False,
    "feat_extract_activation": "gelu",
    "feat_extract_norm": "group",
    "feat_proj_layer_norm": True,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "pad_token_id": 0,
}
_UNSUPPORTED = ("add_adapter", "adapter_attn_dim", "conv_pos_batch_norm")
_MARKS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_NEW_HEAD_SCALE = 0.02


class Wav2Vec2Model(PretrainedModel, CtcTraining):
    row_lengths = RowLengths(shortest=16, longest=2048, at_once_on_cpu=512)

    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        self._config = config = _DEFAULTS | checkpoint.config
        if config["model_type"] == "wav2vec2":  # Only HuBERT reads this key.
            config["feat_proj_layer_norm"] = True
        require_choice("feat_extract_norm", config["feat_extract_norm"], ("group", "layer"))
        if used := [key for key in _UNSUPPORTED if config.get(key)]:
            raise ValueError(f"it uses `{used[0]}`, which is not supported")
        if (rate := checkpoint.preprocessor.get("sampling_rate", SAMPLE_RATE)) != SAMPLE_RATE:
            raise ValueError(f"it takes audio at {rate} Hz, and only {SAMPLE_RATE} is supported")
        network = Wav2Vec2(config)
        extractor, normalised = (
            network.feature_extractor,
            checkpoint.preprocessor.get("do_normalize", True),
        )
        super().__init__(checkpoint, network, Waveform(extractor.stride, normalised), tuning)
        self._reach, self.attention_length = extractor.reach, 6 * config["hidden_size"]
        self.blank_bonus, self.temperature = tuning.blank_bonus, tuning.temperature
        self.tokenizer = _vocabulary(checkpoint, config["vocab_size"], config["pad_token_id"])

    def logits(
        self, params: Weights, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        network = self._network(params)
        x, _ = self._encode(network, batch, key)
        return network.lm_head(x).astype(jnp.float32)

    def transcript(self, best_tokens: np.ndarray) -> str:
        self.require_vocabulary()
        return super().transcript(best_tokens)

    def blank_lowered(self, params: Weights, offset: float) -> dict[str, np.ndarray]:
        """The weights that change: the head's bias, so that any program decodes as we do."""
        bias = np.array(params[_HEAD_BIAS])
        bias[self.tokenizer.blank] -= offset
        return {_HEAD_BIAS: bias}

    def require_vocabulary(self) -> None:
        if not self.tokenizer.letters:
            raise UsageError(
                f"{self.checkpoint.source.name} has no vocab.json, so its tokens mean nothing. "
                "Save the processor beside it, or train it with new_head=true."
            )

    def step_operations(self, rows: int, positions: int) -> float:
        strides, width = self._config["conv_stride"], self._config["hidden_size"]
        total = self._product_operations("encoder.pos_conv_embed.conv.weight_v")
        for index in range(len(strides)):
            each = self._product_operations(f"feature_extractor.conv_layers.{index}.conv.weight")
            total += each * math.prod(strides[index + 1 :])
        for name in self.matrices:
            total += self._product_operations(name)
            if name.endswith("q_proj.weight"):
                total += 2 * positions * self._product_operations(name) // width
        return rows * positions * total

    def _is_fixed(self, name: str) -> bool:
        """A softmax or a norm removes these biases, so their gradient is rounding error alone."""
        is_normed = self._config["feat_extract_norm"] == "group"
        first_bias = "feature_extractor.conv_layers.0.conv.bias"
        return name.endswith(".k_proj.bias") or (is_normed and name == first_bias)

    def _real_positions(self, batch: Batch) -> Array:
        stride = self.front_end.stride
        ends = jnp.arange(batch.features.shape[1] // stride) * stride + self._reach
        return ends[None] <= batch.frames[:, :1]


def with_new_head(checkpoint: Checkpoint, letters: str, rng: np.random.Generator) -> Checkpoint:
    """A random head, and a vocabulary of these letters."""
    tokens, config = [*_MARKS.values(), *"|-'", *letters], checkpoint.config
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": len(tokens)}
    documents: dict[str, Any] = {
        name: {} for name in TOKENIZER_FILES if name in checkpoint.files
    } | {
        CONFIG: config | ids,
        "vocab.json": {token: number for number, token in enumerate(tokens)},
        "tokenizer_config.json": _MARKS | {"tokenizer_class": "Wav2Vec2CTCTokenizer"},
    }
    head = _NEW_HEAD_SCALE * rng.standard_normal((len(tokens), config["hidden_size"]), np.float32)
    weights = {HEAD: head, _HEAD_BIAS: np.zeros(len(tokens), np.float32)}
    return checkpoint.with_documents(documents).with_weights(weights)


def with_blocks(checkpoint: Checkpoint, blocks: int) -> Checkpoint:
    """Without the blocks above these."""
    config = checkpoint.config
    if blocks > config["num_hidden_layers"]:
        raise UsageError(
            f"pretrained.blocks={blocks}, but {checkpoint.source.name} has only "
            f"{config['num_hidden_layers']}."
        )
    return checkpoint.with_documents({CONFIG: config | {"num_hidden_layers": blocks}})


def _vocabulary(checkpoint: Checkpoint, size: int, blank: int | None) -> CtcVocabulary:
    ids = checkpoint.document("vocab.json") | checkpoint.document("added_tokens.json")
    settings = checkpoint.document("tokenizer_config.json")

    def token(role: str, default: str) -> str:
        found = settings.get(role) or default
        return found["content"] if isinstance(found, dict) else found

    # The blank that the loss used, unless a config was left with a letter's number there.
    if blank is None or blank in [number for text, number in ids.items() if len(text) == 1]:
        blank = ids[token("pad_token", "<pad>")]
    return CtcVocabulary(ids, size, blank, token("word_delimiter_token", "|"))
