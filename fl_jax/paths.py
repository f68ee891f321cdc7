"""`data_prep`'s rule for paths, with the error that the rest of the package raises."""

from pathlib import Path

from fl_jax.data_prep import paths
from fl_jax.errors import users_mistake


def local_path(given: str | Path) -> Path:
    with users_mistake():
        return paths.local_path(given)
