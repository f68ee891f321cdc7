"""LoRA adapters as the library PEFT saves them.

Its matrix W acts as W + scale · B·A, with A of [rank, inputs] and B of [outputs, rank]. Whole
layers may lie beside the factors, and replace those of the base.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fl_jax.errors import UsageError
from fl_jax.models import adapters
from fl_jax.models.pretrained import hub
from fl_jax.models.pretrained.checkpoint import WHISPER_EMBEDDING, WHISPER_OUTPUT, Checkpoint
from fl_jax.models.pretrained.families import is_whisper, saved_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WRAPPER = "base_model.model."  # What PEFT puts before transformers' names.
# In the metadata of an export's weights: the `Source.sha256` of its base.
BASE_KEY = "fl_jax_base_sha256"
# Among an export's `target_modules`, where it names none. PEFT keeps no other note when it saves.
OWN_MARK = "trained_with_fl_jax"

Weights = dict[str, np.ndarray]

_SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# The tensors show what these chose.
_SEEN_IN_TENSORS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_bias", "use_dora"),
)
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size"),
)
# Other ways to begin change the base's weights as well.
_PLAIN_BEGINNINGS = (True, False, "gaussian", "orthogonal", "eva")


def merged(base: Checkpoint, settings: Mapping[str, Any], tensors: Weights) -> Weights:
    """The base's weights with the adapter in them. Raises a ValueError for what it cannot do."""
    _check_settings(settings)
    weights, factors = dict(base.weights), collections.defaultdict[str, Weights](dict)
    changes_tied = any(x.startswith(("decoder.embed_tokens.", "proj_out.")) for x in tensors)
    if changes_tied and WHISPER_EMBEDDING in weights:  # PEFT changes each of the two alone.
        weights.setdefault(WHISPER_OUTPUT, weights[WHISPER_EMBEDDING])
    for name, tensor in tensors.items():
        module, mark, part = name.partition(".lora_")
        if mark:
            factors[module][f"lora_{part}"] = tensor
        else:
            weights[name] = tensor
    for module, own in sorted(factors.items()):
        if f"{module}.weight" not in weights:
            raise ValueError(f"it adapts {module}, which its base lacks")
        scale = _scale(settings, saved_name(module, base.config))
        weights |= _adapted(module, weights, own, scale)
    return weights


def _adapted(module: str, weights: Weights, own: Weights, scale: float) -> Weights:
    """The layers of one module that its tensors change."""
    weight, changed = weights[f"{module}.weight"], {}
    is_table = "lora_embedding_A" in own
    names = [f"lora_embedding_{x}" if is_table else f"lora_{x}.weight" for x in "AB"]
    a, b = (x.reshape(len(x), -1) for x in map(own.pop, names))  # A convolution's have more axes.
    step = (b @ a).T if is_table else b @ a
    if (len(step), step.size) != (len(weight), weight.size):
        raise ValueError(f"its factors for {module} do not fit that layer's {weight.shape}")
    weight = weight + scale * step.reshape(weight.shape)
    if "lora_B.bias" in own:
        changed[f"{module}.bias"] = weights[f"{module}.bias"] + scale * own.pop("lora_B.bias")
    if weight.ndim == 2 and not is_table and "lora_magnitude_vector" in own:  # DoRA
        weight *= (own.pop("lora_magnitude_vector") / np.linalg.norm(weight, axis=1))[:, None]
    if own:
        raise ValueError(f"its tensor {module}.{min(own)} is not supported")
    return changed | {f"{module}.weight": weight}


def _scale(settings: Mapping[str, Any], module: str) -> float:
    def own(patterns: str, usual: str) -> float:
        chosen = (settings.get(patterns) or {}).items()
        try:
            matches = [value for key, value in chosen if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error as error:
            raise ValueError(f"its `{patterns}` has a key that is no regular expression") from error
        return matches[0] if matches else settings.get(usual, 8)

    rank = own("rank_pattern", "r")
    return own("alpha_pattern", "lora_alpha") / (rank**0.5 if settings.get("use_rslora") else rank)


def _check_settings(settings: Mapping[str, Any]) -> None:
    """PEFT gains variants often, and each has a key that is unset by default."""
    known = (*_SCALING, *_SEEN_IN_TENSORS, *_WITHOUT_EFFECT)
    supported = {"peft_type": ("LORA",), "init_lora_weights": _PLAIN_BEGINNINGS}
    for key, value in settings.items():
        if value and key not in known and value not in supported.get(key, ()):
            raise ValueError(f"its `{key}` is {value!r:.60}, which is not supported")


def as_adapter(tuned: Checkpoint) -> tuple[dict[str, Any], Weights]:
    """The settings and the tensors that make `tuned` of its source. Its factors are not merged."""
    source, config = tuned.source, tuned.config
    changed = sorted(tuned.changed & tuned.weights.keys())
    whole = {name.rpartition(".")[0] for name in changed if not adapters.is_factor(name)}
    low_rank = {name.rpartition(".")[0] for name in changed if adapters.is_factor(name)} - whole
    _require_adaptable(tuned, whole, low_rank)
    # A module that was also trained whole is saved so, with its factors in it.
    plain = adapters.merged(tuned.weights)
    tensors = {name: x for name, x in plain.items() if name.rpartition(".")[0] in whole}
    for module in low_rank:
        tensors[f"{module}.lora_A.weight"] = tuned.weights[module + adapters.RANDOM_FACTOR].T
        tensors[f"{module}.lora_B.weight"] = tuned.weights[module + adapters.ZERO_FACTOR].T
    rank = len(tensors[f"{min(low_rank)}.lora_A.weight"])
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": source.name.removeprefix(hub.PREFIX),
        "revision": source.revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [*(saved_name(x, config) for x in sorted(low_rank)), OWN_MARK],
        "modules_to_save": [saved_name(module, config) for module in sorted(whole)] or None,
        "inference_mode": True,
    }
    return settings, {WRAPPER + saved_name(name, config): x for name, x in tensors.items()}


def _require_adaptable(tuned: Checkpoint, whole: set[str], low_rank: set[str]) -> None:
    above = f"encoder.layers.{tuned.encoder_config.get('num_hidden_layers')}."
    is_cut = not is_whisper(tuned) and any(x.startswith(above) for x in tuned.weights)
    # The first is tied to another layer, and the second is stored in two parts.
    odd = [x for x in sorted(whole) if x.endswith(("embed_tokens", "pos_conv_embed.conv"))]
    obstacles = {
        "it has no `lora`, or has trained those layers whole too": not low_rank,
        "it began from an adapter": CONFIG in tuned.files,
        "pretrained.blocks has dropped blocks": is_cut,
        f"it has trained {', '.join(odd)}": odd,
    }
    if found := [obstacle for obstacle, applies in obstacles.items() if applies]:
        raise UsageError(f"This run cannot be an adapter: {found[0]}. Export it without --adapter.")
