"""Settings and data in the plain words of a figure. Its CSV and caption keep the exact ones."""

import re
from collections.abc import Mapping
from pathlib import Path

from fl_jax.config.settings import Clipping
from fl_jax.runs.scored_data import ScoredData

NOISE = "noise σ"

_KEYS = {
    "client.batch_size": "batch size {}",
    "client.clip_norm": "local gradients clipped to {}",
    "client.epochs": "{} local epochs",
    "client.proximal": "proximal term {}",
    "client.steps": "{} local steps",
    "clipping.bound": "clipping bound {}",
    "data": "corpus {}",
    "init_from": "from {}",
    "model.dtype": "{}",
    "privacy.delta": "δ = {}",
    "privacy.epsilon": "target ε = {}",
    "privacy.noise": "{} noise",
    "privacy.noise_multiplier": "noise multiplier {}",
    "privacy.sigma": f"{NOISE} = {{}}",
    "rounds": "{} rounds",
    "run": "{}",
    "sampling": "{} sampling",
    "server.learning_rate": "learning rate {}",
    "server.optimizer": "{}",
    "shrink_norms": "norms shrunk by {}",
    "start": "{} start",
}
_SHARES = {"uniform": "equal shares", "dim": "shares by size", "public": "measured shares"}
_CLIPPING = {
    "global": "global clipping",
    "per_layer": "per-layer clipping",
    "adaptive": "adaptive clipping",
    "adaptive_per_layer": "adaptive per-layer clipping",
}
_OPTIMIZERS = ("Adam", "AdamW", "LAMB", "LARS", "SGD")
_METHODS = ("BLT", "IID", "LoRA", "Poisson", "SCAFFOLD")
_SPELLINGS = {name.lower(): name for name in (*_OPTIMIZERS, *_METHODS)}
_NOISE_KEYS = ("privacy.noise_multiplier", "privacy.sigma", "sigma")
_FINGERPRINTS = ("corpus", "trial")


def settings(labels: Mapping[str, object]) -> str:
    """
    >>> settings({"server.learning_rate": "0.01", "clipping.split": "dim", "new_head": "False"})
    'learning rate 0.01, shares by size, no new head'
    >>> settings({"privacy.sigma": "0.0", "lora.rank": "4", "corpus": "3f84f595"})
    'no noise, LoRA rank 4'
    """
    shown = (_setting(key, str(x)) for key, x in labels.items() if key not in _FINGERPRINTS)
    return ", ".join(dict.fromkeys(shown))


def name(text: str) -> str:
    """That of a stage, a key or a folder, which a study calls after its settings.

    >>> name("less_noise"), name("start=lars,seed=0,trial=4546d64ebf")
    ('less noise', 'LARS start, seed 0')
    """
    if pairs := re.findall(r"([\w.]+)=(.*?)(?=,[\w.]+=|$)", text):
        return settings(dict(pairs))
    return " ".join(_SPELLINGS.get(word, word) for word in re.split("[_ ]", text))


def clipping(rule: Clipping) -> str:
    if rule.kind not in _CLIPPING:
        return settings({"clipping.kind": rule.kind, **rule.options})
    details = {
        _CLIPPING[rule.kind]: True,
        _SHARES[rule.split]: rule.per_layer,
        f"quantile {rule.quantile:g}": rule.adaptive,
        f"power {rule.power:g}": rule.measured,
        "capped": rule.per_layer and rule.rule == "cap",
        **{f"{pattern} × {factor:g}": True for pattern, factor in rule.budgets.items()},
    }
    return ", ".join(text for text, shown in details.items() if shown)


def speech(data: ScoredData) -> str:
    part = f"held-out {data.split} speakers" if data.held_out else f"{data.split} split"
    return f"{data.corpus}, {part}"


def _setting(key: str, value: str) -> str:
    words, value = name(key.replace(".", " ")), re.sub(r"^(\d+)\.0$", r"\1", value)
    if key in _NOISE_KEYS and value == "0":
        return "no noise"
    if value.lower() in ("none", "null", "false", "[]", "{}"):
        return "no " + {"clipping.kind": "clipping", "init_from": "starting model"}.get(key, words)
    if value.lower() == "true":
        return words
    if key == "clipping.split":
        return _SHARES.get(value, value)
    if key in ("clipping", "clipping.kind"):
        if value in _SHARES:
            return f"{_CLIPPING['per_layer']}, {_SHARES[value]}"
        return _CLIPPING.get(value, f"{name(value.rpartition(':')[2])} clipping")
    if key in ("data", "init_from"):
        value = Path(value).name
    value = name(re.sub(r"^[\[{]|[\]}]$|'", "", value) if value.startswith(("[", "{")) else value)
    return _KEYS[key].format(value) if key in _KEYS else f"{words} {value}"
