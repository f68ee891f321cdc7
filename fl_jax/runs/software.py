"""Which code is running."""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

PACKAGES = "fl-jax jax jaxlib flax optax dp-accounting jax-privacy numpy scipy".split()  # noqa: SIM905


def software() -> dict[str, Any]:
    packages = {}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return {
        "python": platform.python_version(),
        "packages": packages,
        "system": platform.platform(),
    }


@functools.cache
def own_code() -> str:
    """Researchers edit it, and its version stays the same."""
    files = Path(__file__).parents[1].rglob("*.py")
    each = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(each)).hexdigest()
