"""From a checkpoint to its family's model, and back to what transformers loads."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fl_jax.checks import require_count
from fl_jax.errors import UsageError
from fl_jax.models import adapters
from fl_jax.models.pretrained import mms
from fl_jax.models.pretrained.checkpoint import CONFIG, PRIVACY, SMALL_FILES, Checkpoint, understood
from fl_jax.models.pretrained.ctc_head import HEAD
from fl_jax.models.pretrained.parakeet.model import ParakeetCtc, ParakeetTransducer
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.tokenizer_files import vocabularies_by_language
from fl_jax.models.pretrained.w2v_bert import W2vBertModel
from fl_jax.models.pretrained.wav2vec2 import Wav2Vec2Model
from fl_jax.models.pretrained.whisper import rules
from fl_jax.models.pretrained.whisper.model import WhisperModel
from fl_jax.models.recognizer.architecture import LARGEST
from fl_jax.speech.languages import same_language

Pretrained = Wav2Vec2Model | W2vBertModel | WhisperModel | ParakeetCtc | ParakeetTransducer

WITH_LANGUAGE_MODEL = "Wav2Vec2ProcessorWithLM"
BATCH_COUNT = "num_batches_tracked"


class Family(NamedTuple):
    """Our class, and transformers' names: of its own, of the model's body, and of its features."""

    model: type[Pretrained]
    saved_as: str
    body: str
    extractor: str


# By model_type.
FAMILIES = {
    "wav2vec2": Family(Wav2Vec2Model, "Wav2Vec2ForCTC", "wav2vec2", "Wav2Vec2"),
    "hubert": Family(Wav2Vec2Model, "HubertForCTC", "hubert", "Wav2Vec2"),
    "wav2vec2-bert": Family(W2vBertModel, "Wav2Vec2BertForCTC", "wav2vec2_bert", "SeamlessM4T"),
    "whisper": Family(WhisperModel, "WhisperForConditionalGeneration", "model", "Whisper"),
    "parakeet_ctc": Family(ParakeetCtc, "ParakeetForCTC", "", "Parakeet"),
    "parakeet_rnnt": Family(ParakeetTransducer, "ParakeetForRNNT", "", "Parakeet"),
    "parakeet_tdt": Family(ParakeetTransducer, "ParakeetForTDT", "", "Parakeet"),
}
# Settings that may name a folder of the machine that saved the model, or the weights' old type.
_STALE_ENDINGS = ("name_or_path", "_file", "torch_dtype")


class UnknownLanguage(UsageError):
    """A model knows several languages, and not this one."""


def is_whisper(checkpoint: Checkpoint) -> bool:
    return checkpoint.config["model_type"] == "whisper"


def writes_letters(checkpoint: Checkpoint) -> bool:
    """With a CTC head that may be absent, or replaced. The other families write word pieces."""
    return FAMILIES[checkpoint.config["model_type"]].model in (Wav2Vec2Model, W2vBertModel)


def has_head(checkpoint: Checkpoint) -> bool:
    return not writes_letters(checkpoint) or HEAD in checkpoint.weights


def model_of(checkpoint: Checkpoint, tuning: Tuning | None = None) -> Pretrained:
    if not has_head(checkpoint):
        raise UsageError(
            f"{checkpoint.source.name} is an encoder with no CTC head, so it cannot transcribe. "
            "Give it as init_from to a run, which trains one."
        )
    config = checkpoint.config
    with understood(checkpoint):
        for key in ("num_hidden_layers", "encoder_layers", "decoder_layers"):
            blocks = checkpoint.encoder_config.get(key, 1)
            require_count(f"its number of blocks, {key},", blocks, most=LARGEST.blocks)
        return FAMILIES[config["model_type"]].model(checkpoint, tuning or Tuning())


def known_languages(checkpoint: Checkpoint) -> list[str]:
    """Its own names for those that it can be told. A model of one language has none."""
    if is_whisper(checkpoint):
        return list(rules.language_tokens(checkpoint))
    return list(vocabularies_by_language(checkpoint))


def in_language(checkpoint: Checkpoint, language: str) -> Checkpoint:
    """One that transcribes that language, given by any usual code or name."""
    with understood(checkpoint):
        if not (known := known_languages(checkpoint)):
            return checkpoint
        name, meant = checkpoint.source.name, same_language(language, known)
        if not meant:
            raise UnknownLanguage(f"{name} does not know the language {language!r}.")
        if len(meant) > 1:
            raise UnknownLanguage(f"For {name}, {language!r} may be any of {', '.join(meant)}.")
        return (rules if is_whisper(checkpoint) else mms).in_language(checkpoint, meant[0])


def without_adapters(checkpoint: Checkpoint) -> Checkpoint:
    weights = adapters.merged(checkpoint.weights)
    moved = {name for name, x in weights.items() if x is not checkpoint.weights[name]}
    changed = {name for name in checkpoint.changed | moved if not adapters.is_factor(name)}
    return dataclasses.replace(checkpoint, weights=weights, changed=frozenset(changed))


def saved_name(name: str, config: Mapping[str, Any]) -> str:
    """A layer's name as transformers has it."""
    body = FAMILIES[config["model_type"]].body
    is_head = name.partition(".")[0] in ("lm_head", "proj_out")
    return name if is_head or not body else f"{body}.{name}"


def for_transformers(
    checkpoint: Checkpoint,
) -> tuple[dict[str, Any], dict[str, bytes], dict[str, np.ndarray]]:
    """The config, the other files and the weights of a checkpoint that has no adapters."""
    config = checkpoint.config
    # transformers masks frames with that vector when it trains.
    names = [*model_of(checkpoint).weight_shapes, "masked_spec_embed"]
    weights = {
        saved_name(x, config): checkpoint.weights[x] for x in names if x in checkpoint.weights
    }
    # It has no use for these counts, and warns if they are missing.
    for name in filter(lambda name: name.endswith(".running_mean"), names):
        weights[name.replace("running_mean", BATCH_COUNT)] = np.zeros((), np.int64)
    saved_as = FAMILIES[config["model_type"]].saved_as
    own: dict[str, Any] = {"architectures": [saved_as], "dtype": "float32"}
    if encoder := config.get("encoder_config"):
        own["encoder_config"] = _current(encoder) | {"dtype": "float32"}
    return _current(config) | own, small_files(checkpoint), weights


def small_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Those of the tokenizer, the preprocessor and decoding, as an export has them."""
    files = {}
    for name, content in checkpoint.files.items():
        if name.endswith("_config.json"):
            content = json.dumps(_current(checkpoint.document(name)), indent=2).encode()
        # A new head has emptied the files of the old vocabulary.
        if name in SMALL_FILES and name not in (CONFIG, PRIVACY) and content.strip() != b"{}":
            files[name] = content
    return files


def _current(settings: Any) -> Any:
    if settings == WITH_LANGUAGE_MODEL:  # An export has none.
        return "Wav2Vec2Processor"
    if not isinstance(settings, dict):
        return settings
    return {key: _current(x) for key, x in settings.items() if not key.endswith(_STALE_ENDINGS)}
