"""Keeps compiled programs on disk, so that only the first run of a model waits for them."""

import contextlib
import warnings
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from fl_jax.caches import cache_folder
from fl_jax.execution.processes import may_cache_programs

_MOST_BYTES = 2 * 2**30


def use_compile_cache() -> None:
    """A cache that was set up through JAX's own settings is left as it is, where it is safe."""
    if not may_cache_programs():
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # With no writable home, or a full one, a run only starts more slowly.
    with contextlib.suppress(OSError):
        folder = cache_folder() / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        _tidy(folder)


def _tidy(folder: Path) -> None:
    """Removes the least used entries, and those that were cut short, which JAX never replaces.

    JAX would keep to a size only under a lock, which a cluster's disk may lack.
    """
    stamp = folder / ".checked"  # So that each entry is read only once.
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    folder.mkdir(exist_ok=True)
    stamp.touch()
    entries, size = {entry: entry.stat() for entry in folder.glob("*-cache")}, 0
    for entry, status in sorted(entries.items(), key=lambda pair: -pair[1].st_atime):
        size += status.st_size
        if size > _MOST_BYTES or not (status.st_mtime < checked or _is_whole(entry)):
            entry.unlink(missing_ok=True)


def _is_whole(entry: Path) -> bool:
    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # Its kind depends on the compressor that JAX has found.
        return False
