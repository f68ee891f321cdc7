"""Keeps compiled programs on disk, so that only the first run of a model waits for them."""

import contextlib
import warnings
from pathlib import Path

import filelock
import jax
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from fl_jax.caches import cache_folder
from fl_jax.execution.processes import may_cache_programs

_MOST_BYTES = 2 * 2**30
_SECONDS_FOR_LOCK = 10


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
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        _remove_cut_entries(folder)


def _remove_cut_entries(folder: Path) -> None:
    """JAX never replaces one, and adds nothing to a cache in which one lacks its time of use."""
    stamp = folder / ".checked"  # So that each entry is read only once.
    with filelock.FileLock(folder / ".lockfile", _SECONDS_FOR_LOCK):  # JAX writes under this lock.
        checked = stamp.stat().st_mtime if stamp.exists() else 0
        for entry in folder.glob("*-cache"):
            used = entry.with_name(entry.name.removesuffix("cache") + "atime")
            if not (used.exists() and (entry.stat().st_mtime < checked or _is_whole(entry))):
                entry.unlink()
                used.unlink(missing_ok=True)
        stamp.touch()


def _is_whole(entry: Path) -> bool:
    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # Its kind depends on the compressor that JAX has found.
        return False
