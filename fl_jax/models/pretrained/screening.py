"""Goes through all that a stranger's checkpoint holds, so that nothing is silently ignored.

Each family checks the settings that it reads. What could be overlooked is checked here. A run keeps
the outcome, so stored runs and exports are not screened again.
"""

import dataclasses
import logging

import numpy as np

from fl_jax.errors import UsageError
from fl_jax.models.pretrained import families
from fl_jax.models.pretrained.checkpoint import (
    CONFIG,
    PREPROCESSOR,
    PROCESSOR,
    TOKENIZER_CONFIG,
    WHISPER_EMBEDDING,
    WHISPER_OUTPUT,
    Checkpoint,
    require_settings,
    understood,
)
from fl_jax.models.pretrained.ctc_head import with_new_head
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.whisper.rules import with_whole_rules
from fl_jax.speech.features.whisper_mel import WhisperMel

log = logging.getLogger(__name__)

# By the first part of their names: the mask's vector, and the heads of pretraining and other tasks.
_TENSORS_WITHOUT_EFFECT = (
    *("masked_spec_embed", "quantizer", "project_q", "project_hid", "final_proj"),
    *("label_embeddings_concat", "layer_weights", "projector", "classifier"),
)


def screened(checkpoint: Checkpoint) -> Checkpoint:
    """With what its files only imply spelled out. Raises a UsageError that names any obstacle."""
    with understood(checkpoint):
        if families.is_whisper(checkpoint):
            checkpoint = with_whole_rules(_with_output_as_stored(checkpoint))
        whole = checkpoint
        if families.writes_letters(whole):  # Its own head may be absent, or about to be replaced.
            whole = with_new_head(checkpoint, "", np.random.default_rng(0))
        model = families.model_of(whole, Tuning(selection=None))
        family, preprocessor = families.FAMILIES[whole.config["model_type"]], whole.preprocessor
        require_settings(preprocessor, feature_extractor_type=f"{family.extractor}FeatureExtractor")
        if isinstance(model.front_end, WhisperMel):
            require_settings(preprocessor, padding_side="right", **model.front_end.settings)
    for name in sorted(checkpoint.weights.keys() - model.weight_shapes.keys()):
        # The softmax removes a bias of the keys.
        is_idle = name.endswith((".k_proj.bias", families.BATCH_COUNT))
        if not (is_idle or name.partition(".")[0] in _TENSORS_WITHOUT_EFFECT):
            raise UsageError(
                f"{checkpoint.source.name} has the tensor {name}, for which its {CONFIG} describes "
                "no layer. Use the config that was saved with these weights."
            )
    documents = map(checkpoint.document, (PREPROCESSOR, PROCESSOR, TOKENIZER_CONFIG))
    if any(x.get("processor_class") == families.WITH_LANGUAGE_MODEL for x in documents):
        log.warning(
            "%s comes with a language_model, which is used only if you give its file as --lm.",
            checkpoint.source.name,
        )
    return checkpoint


def _with_output_as_stored(checkpoint: Checkpoint) -> Checkpoint:
    """As in transformers, an output that differs from the embedding is not tied to it."""
    weights, config = checkpoint.weights, checkpoint.config
    if WHISPER_OUTPUT not in weights or not config.get("tie_word_embeddings", True):
        return checkpoint
    if WHISPER_EMBEDDING not in weights:
        checkpoint = checkpoint.with_weights({WHISPER_EMBEDDING: weights[WHISPER_OUTPUT]})
    elif not np.array_equal(weights[WHISPER_OUTPUT], weights[WHISPER_EMBEDDING]):
        return checkpoint.with_documents({CONFIG: config | {"tie_word_embeddings": False}})
    rest = {name: x for name, x in checkpoint.weights.items() if name != WHISPER_OUTPUT}
    return dataclasses.replace(checkpoint, weights=rest)
