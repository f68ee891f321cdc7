"""Where fl-jax keeps what it can compute again."""

from pathlib import Path

import platformdirs

from fl_jax.errors import writing

OR_ANOTHER_CACHE = ", or set XDG_CACHE_HOME to another folder"


def cache_path() -> Path:
    return platformdirs.user_cache_path("fl-jax")


def cache_folder() -> Path:
    """Makes it. It holds features of private speech, so only its owner may enter it."""
    folder = cache_path()
    with writing(f"the cache {folder}", OR_ANOTHER_CACHE):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    return folder
