"""Finds an experiment's prepared corpus, and makes the synthetic one when it is missing."""

import logging
from pathlib import Path

import filelock
import platformdirs

from fl_jax.data_prep.prepare import prepare
from fl_jax.training.config import Config
from fl_jax.training.progress import progress_bar

log = logging.getLogger(__name__)

# Raise it when the synthesiser's output changes, so that no stale copy is used.
_SYNTHETIC_VERSION = 1


def corpus_folder(config: Config) -> Path:
    if config.data is not None:
        return Path(config.data).expanduser()
    speakers, seed = config.synthetic.speakers, config.synthetic.seed
    cache = platformdirs.user_cache_path("fl-jax", ensure_exists=True)
    folder = cache / f"synthetic-v{_SYNTHETIC_VERSION}-speakers{speakers}-seed{seed}"
    with filelock.FileLock(cache / f"{folder.name}.lock"):
        if not folder.exists():
            log.info("Preparing synthetic speech in %s, once.", folder)
            with progress_bar("synthetic clips") as update:
                prepare("synthetic", folder, progress=update, speakers=speakers, seed=seed)
    return folder
