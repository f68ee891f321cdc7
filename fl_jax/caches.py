"""Where fl-jax keeps what it can compute again."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """It holds features of private speech, so only its owner may enter it."""
    folder = platformdirs.user_cache_path("fl-jax", ensure_exists=True)
    folder.chmod(0o700)
    return folder
