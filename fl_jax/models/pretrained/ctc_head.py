"""What the public encoders with a CTC head share."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from fl_jax.errors import UsageError
from fl_jax.models.ctc_model import CtcTraining
from fl_jax.models.pretrained.checkpoint import (
    CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY,
    Checkpoint,
    understood,
)
from fl_jax.models.pretrained.pretrained_model import PretrainedModel, Weights
from fl_jax.models.pretrained.tokenizer_files import CTC_MARKS, ctc_vocabulary
from fl_jax.speech.batch import Batch
from fl_jax.speech.vocabularies import CtcVocabulary

HEAD, HEAD_BIAS = "lm_head.weight", "lm_head.bias"

_NEW_HEAD_SCALE = 0.02


class PretrainedCtc(PretrainedModel, CtcTraining):
    """Its network has the module that `head` names above its stages."""

    head = "lm_head"

    @functools.cached_property
    def tokenizer(self) -> CtcVocabulary:  # type: ignore[override]
        with understood(self.checkpoint):
            return ctc_vocabulary(self.checkpoint)

    @property
    def made_from(self) -> object:
        return super().made_from, self.tokenizer.blank

    def logits(
        self, params: Weights, batch: Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "rows positions tokens"]:
        network = self._network(params)
        return getattr(network, self.head)(self._encode(network, batch, key)).astype(jnp.float32)

    def blank_lowered(self, params: Weights, offset: float) -> dict[str, np.ndarray]:
        """The weights that change: the head's bias, so that any program decodes as we do."""
        bias = np.array(params[name := f"{self.head}.bias"])
        bias[self.tokenizer.blank] -= offset
        return {name: bias}


def head_inputs(config: Mapping[str, Any]) -> int:
    return (config.get("add_adapter") and config.get("output_hidden_size")) or config["hidden_size"]


def with_vocabulary(
    checkpoint: Checkpoint, ids: dict[str, int], marks: dict[str, str]
) -> Checkpoint:
    """With this one in place of all its tokenizer's files. `marks` are tokens by their roles."""
    emptied: dict[str, Any] = {name: {} for name in TOKENIZER_FILES if name in checkpoint.files}
    numbers = {
        f"{role}_id": ids.get(marks[role]) for role in ("pad_token", "bos_token", "eos_token")
    }
    documents: dict[str, Any] = {
        CONFIG: checkpoint.config | numbers | {"vocab_size": len(checkpoint.weights[HEAD])},
        VOCABULARY: ids,
        TOKENIZER_CONFIG: marks | {"tokenizer_class": "Wav2Vec2CTCTokenizer"},
    }
    return checkpoint.with_documents(emptied | documents)


def with_new_head(checkpoint: Checkpoint, letters: str, rng: np.random.Generator) -> Checkpoint:
    """A random head, and a vocabulary of these letters."""
    tokens = [*CTC_MARKS.values(), *"|-'", *letters]
    head = rng.standard_normal((len(tokens), head_inputs(checkpoint.config)), np.float32)
    weights = {HEAD: _NEW_HEAD_SCALE * head, HEAD_BIAS: np.zeros(len(tokens), np.float32)}
    ids = {token: number for number, token in enumerate(tokens)}
    return with_vocabulary(checkpoint.with_weights(weights), ids, CTC_MARKS)


def with_blocks(checkpoint: Checkpoint, blocks: int) -> Checkpoint:
    """Without the blocks above these."""
    config, encoder = checkpoint.config, checkpoint.encoder_config
    if blocks > encoder["num_hidden_layers"]:
        raise UsageError(
            f"pretrained.blocks={blocks}, but {checkpoint.source.name} has only "
            f"{encoder['num_hidden_layers']}."
        )
    cut = encoder | {"num_hidden_layers": blocks}
    return checkpoint.with_documents(
        {CONFIG: cut if encoder == config else config | {"encoder_config": cut}}
    )
