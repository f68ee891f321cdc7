"""w2v-BERT as a `SpeechModel`."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from fl_jax.checks import require_count
from fl_jax.models.pretrained.checkpoint import Checkpoint, require_settings
from fl_jax.models.pretrained.ctc_head import PretrainedCtc
from fl_jax.models.pretrained.layers import Context
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.w2v_bert.network import W2vBert, steps_per_position
from fl_jax.models.speech_model import RowLengths
from fl_jax.speech.batch import Batch
from fl_jax.speech.features.front_end import SAMPLE_RATE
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
    def __init__(self, checkpoint: Checkpoint, tuning: Tuning) -> None:
        features = {"num_mel_bins": 80, "stride": 2} | checkpoint.preprocessor
        self._stack = features["stride"]
        self._config = config = DEFAULTS | checkpoint.config | {"stack": self._stack}
        require_settings(features, sampling_rate=SAMPLE_RATE)
        require_settings(
            config,
            position_embeddings_type="relative_key",
            feature_projection_input_dim=self._stack * features["num_mel_bins"],
        )
        if config["add_adapter"]:
            # With any other, transformers' convolutions and masks disagree on the lengths.
            require_settings(config, adapter_kernel_size=config["adapter_stride"] // 2 * 2 + 1)
            layers = config["num_adapter_layers"]
            require_count("num_adapter_layers", layers, least=0, most=_MOST_ADAPTER_LAYERS)
        if tuning.fused_attention:
            raise ValueError("model.attention=cudnn cannot add its relative positions")
        self._steps = steps = steps_per_position(config)
        front_end = KaldiMel(features["num_mel_bins"], self._stack * steps)
        super().__init__(checkpoint, W2vBert(config), front_end, tuning)
        self.row_lengths = RowLengths(*(-(-count // steps) for count in (16, 2048, 512, 100)))
        self.attention_length = 12 * config["hidden_size"] / steps
        self._stride = front_end.stride

    def real(self, batch: Batch) -> Bool[Array, "rows positions"]:
        """A position needs a whole stack of frames."""
        return self._marks(batch) >= self._stack

    def step_operations(self, rows: int, positions: int) -> float:
        """The adapter counts as if it did not shorten, which is a few percent of the whole."""
        steps, total = positions * self._steps, 0
        for name, shape in self._all_shapes.items():
            if name in self.matrices or shape.ndim == 3:
                total += self._product_operations(name)
            if name.endswith("linear_q.weight"):
                total += 2 * steps * self._product_operations(name) // shape.shape[0]
        return rows * steps * total

    def _is_fixed(self, name: str) -> bool:
        """The softmax removes this bias, so its gradient is rounding error alone."""
        return name.endswith(".linear_k.bias")

    def _marks_of_features(self, batch: Batch) -> Array:
        """The frames in each position."""
        firsts = jnp.arange(0, batch.features.shape[1], self._stride)
        return jnp.clip(batch.frames[:, :1] - firsts[None], 0, self._stride)

    def _context(self, batch: Batch, real: Array) -> Context:
        return Context(self._marks(batch).sum(axis=1).astype(jnp.int32), jnp.asarray(real))
