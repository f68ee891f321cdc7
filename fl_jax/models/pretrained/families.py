"""From a checkpoint to its family's model, and back to what transformers loads."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from fl_jax.checks import require_count
from fl_jax.errors import UsageError
from fl_jax.models import adapters
from fl_jax.models.pretrained.checkpoint import CONFIG, PRIVACY, Checkpoint
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.models.pretrained.wav2vec2.model import HEAD, Wav2Vec2Model
from fl_jax.models.pretrained.whisper.model import WhisperModel
from fl_jax.models.recognizer.architecture import LARGEST

Pretrained = Wav2Vec2Model | WhisperModel

# transformers' class, and its name for the body.
_SAVED_AS = {
    "wav2vec2": ("Wav2Vec2ForCTC", "wav2vec2"),
    "hubert": ("HubertForCTC", "hubert"),
    "whisper": ("WhisperForConditionalGeneration", "model"),
}
# Settings that may name a folder of the machine that saved the model, or the weights' old type.
_STALE_ENDINGS = ("name_or_path", "_file", "torch_dtype")


def is_whisper(checkpoint: Checkpoint) -> bool:
    return checkpoint.config["model_type"] == "whisper"


def has_head(checkpoint: Checkpoint) -> bool:
    return is_whisper(checkpoint) or HEAD in checkpoint.weights


def model_of(checkpoint: Checkpoint, tuning: Tuning | None = None) -> Pretrained:
    if not has_head(checkpoint):
        raise UsageError(
            f"{checkpoint.source.name} is an encoder with no CTC head, so it cannot transcribe. "
            "Give it as init_from to a run, which trains one."
        )
    with understood(checkpoint):
        for key in ("num_hidden_layers", "encoder_layers", "decoder_layers"):
            require_count(
                f"its number of blocks, {key},", checkpoint.config.get(key, 1), most=LARGEST.blocks
            )
        family = WhisperModel if is_whisper(checkpoint) else Wav2Vec2Model
        return family(checkpoint, tuning or Tuning())


@contextlib.contextmanager
def understood(checkpoint: Checkpoint) -> Iterator[None]:
    """Around code that reads a checkpoint's settings, which anybody may have written."""
    try:
        yield
    except UsageError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        problem = f"its files lack {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"Cannot use {checkpoint.source.name}: {problem}.") from error


def without_adapters(checkpoint: Checkpoint) -> Checkpoint:
    weights = adapters.merged(checkpoint.weights)
    moved = {name for name, x in weights.items() if x is not checkpoint.weights[name]}
    changed = {name for name in checkpoint.changed | moved if not adapters.is_factor(name)}
    return dataclasses.replace(checkpoint, weights=weights, changed=frozenset(changed))


def for_transformers(
    checkpoint: Checkpoint,
) -> tuple[dict[str, Any], dict[str, bytes], dict[str, np.ndarray]]:
    """The config, the other files and the weights of a checkpoint that has no adapters."""
    architecture, body = _SAVED_AS[checkpoint.config["model_type"]]
    # transformers masks frames with that vector when it trains.
    names = [*model_of(checkpoint).weight_shapes, "masked_spec_embed"]
    weights = {
        name if name.startswith(("lm_head.", "proj_out.")) else f"{body}.{name}": weight
        for name in names
        if (weight := checkpoint.weights.get(name)) is not None
    }

    files = {}
    for name, content in checkpoint.files.items():
        if name.endswith("_config.json"):
            content = json.dumps(_current(checkpoint.document(name)), indent=2).encode()
        # A new head has emptied the files of the old vocabulary.
        if name not in (CONFIG, PRIVACY) and content.strip() != b"{}":
            files[name] = content
    config = _current(checkpoint.config) | {"architectures": [architecture], "dtype": "float32"}
    return config, files, weights


def _current(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _current(x) for key, x in settings.items() if not key.endswith(_STALE_ENDINGS)}
