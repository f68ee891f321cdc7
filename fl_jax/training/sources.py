"""Digests of the files that a run begins from, which tell a moved one from another."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fl_jax.errors import UsageError
from fl_jax.runs.checkpoints import checksum, read_newest
from fl_jax.runs.folder import RunFolder

SOURCE_KEYS = ("init_from", "tokenizer.text", "tokenizer.model")


def digest_of_weights(weights: Mapping[str, np.ndarray]) -> str:
    return f"{checksum(dict(weights)):08x}"


def digest_at(key: str, path: str) -> str | None:
    """None if nothing of that kind is there."""
    try:
        if key != "init_from":
            return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()
        _, (weights,) = read_newest(RunFolder(path).checkpoints, "weights")
    except (OSError, UsageError):
        return None
    return digest_of_weights(weights)
