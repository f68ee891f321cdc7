"""Each family of public models, small and with random weights, so that nothing is downloaded."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from fl_jax.models.pretrained import w2v_bert, wav2vec2
from fl_jax.models.pretrained.checkpoint import CONFIG, Checkpoint, Source
from fl_jax.models.pretrained.ctc_head import with_new_head
from fl_jax.models.pretrained.families import model_of
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.whisper import model as whisper
from fl_jax.models.pretrained.whisper.network import Whisper
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.front_end import SAMPLE_RATE, position_count
from fl_jax.trees.layers import named_leaves

_ENCODER = {
    "vocab_size": 32,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
_WAV2VEC2 = {
    "model_type": "wav2vec2",
    "conv_dim": [16, 16, 16],
    "conv_kernel": [40, 10, 9],
    "conv_stride": [20, 4, 4],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
_WHISPER = {
    "model_type": "whisper",
    "vocab_size": 32,
    "d_model": 128,
    "max_source_positions": 100,
    "max_target_positions": 40,
    "decoder_start_token_id": 30,
    "eos_token_id": 31,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 64),
}
# By name: the network, and its settings.
FAMILIES: dict[str, tuple[Any, dict[str, Any]]] = {
    "wav2vec2": (wav2vec2.Wav2Vec2, wav2vec2.DEFAULTS | _ENCODER | _WAV2VEC2),
    "w2v-BERT": (
        w2v_bert.W2vBert,
        w2v_bert.DEFAULTS | _ENCODER | {"model_type": "wav2vec2-bert", "stack": 2},
    ),
    "Whisper": (Whisper, whisper.DEFAULTS | _WHISPER),
}
_SECONDS, _LABELS = (1.5, 0.9), 7


def gradient(family: str, tuning: Tuning) -> np.ndarray:
    """Of the loss of two clips of unlike length, on the default device."""
    model, rng = model_of(_checkpoint(family), tuning), np.random.default_rng(0)
    front_end = model.front_end
    clips = [front_end(rng.normal(0, 0.1, int(x * SAMPLE_RATE)).astype("f")) for x in _SECONDS]
    positions = position_count(len(clips[0]), front_end.stride)
    labels = [rng.integers(5, 30, _LABELS - row) for row in range(len(clips))]
    batch = Batch.of_rows(clips, labels, Shape(len(clips), positions, 1, _LABELS), front_end)
    slope, _ = jax.jit(jax.grad(model.loss, has_aux=True))(
        model.init(jax.random.key(0)), batch, None
    )
    return np.concatenate([np.asarray(x, float) for x in jax.tree.leaves(slope)], axis=None)


def _checkpoint(family: str) -> Checkpoint:
    (network, config), rng = FAMILIES[family], np.random.default_rng(0)

    def random(name: str, shape: tuple[int, ...]) -> np.ndarray:
        spread = 0.1 if len(shape) == 1 else np.prod(shape[1:]) ** -0.5
        is_scale = name.endswith(("norm.weight", "weight_g"))
        return rng.normal(is_scale, spread, shape).astype("float32")

    shapes = named_leaves(nnx.to_pure_dict(nnx.state(network(config))))
    weights = {name: random(name, x.shape) for name, x in shapes.items()}
    bare = Checkpoint(Source(family, None, "", ""), {}, weights).with_documents({CONFIG: config})
    return bare if network is Whisper else with_new_head(bare, "abcdefghijklmnopqrstuvwxyz", rng)
