"""wav2vec2, HuBERT or MMS as a `SpeechModel`."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from fl_jax.checks import require_choice
from fl_jax.models.pretrained.checkpoint import Checkpoint, require_settings
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.wav2vec2.network import Wav2Vec2
from fl_jax.models.speech_model import RowLengths
from fl_jax.speech.batch import Batch
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.speech.features.waveform import Waveform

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

    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        self._config = config = DEFAULTS | checkpoint.config
        if config["model_type"] == "wav2vec2":  # Only HuBERT reads this key.
            config["feat_proj_layer_norm"] = True
        require_choice("feat_extract_norm", config["feat_extract_norm"], ("group", "layer"))
        require_settings(config, add_adapter=False, conv_pos_batch_norm=False)
        require_settings(checkpoint.preprocessor, sampling_rate=SAMPLE_RATE, feature_size=1)
        network = Wav2Vec2(config)
        extractor = network.feature_extractor
        normalised = checkpoint.preprocessor.get("do_normalize", True)
        super().__init__(checkpoint, network, Waveform(extractor.stride, normalised), tuning)
        self._reach, self.attention_length = extractor.reach, 6 * config["hidden_size"]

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

    def _marks_of_features(self, batch: Batch) -> Array:
        stride = self.front_end.stride
        ends = jnp.arange(batch.features.shape[1] // stride) * stride + self._reach
        return ends[None] <= batch.frames[:, :1]
