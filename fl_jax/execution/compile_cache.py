"""Keeps compiled programs on disk, so that only the first run of a model waits for them."""

import contextlib

import jax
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
    with contextlib.suppress(OSError):  # With no writable home, a run only starts more slowly.
        folder = cache_folder() / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()
