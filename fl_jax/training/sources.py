"""Digests of the files that a run begins from, which tell a moved one from another."""

import hashlib
from pathlib import Path

from fl_jax.errors import UsageError
from fl_jax.training.stored_model import StoredModel

SOURCE_KEYS = ("init_from", "tokenizer.text", "tokenizer.model")


def digest_at(key: str, path: str) -> str | None:
    """None if nothing of that kind is there."""
    try:
        if key == "init_from":
            return StoredModel(path).digest
        return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()
    except (OSError, UsageError):
        return None
