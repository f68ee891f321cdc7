import os
import subprocess
import sys

from fl_jax.execution import compile_cache

PROGRAM = """
import errno, fcntl, jax
from fl_jax.execution.compile_cache import use_compile_cache

def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = no_locks
use_compile_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_raise_persistent_cache_errors", True)
for function in (jax.lax.sin, jax.lax.cos, jax.lax.exp):
    jax.jit(function)(1.0)
"""


def test_entries_that_were_cut_short_are_made_again_and_the_others_stay(tmp_path):
    own = {key: x for key, x in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}

    def entries():
        environment = own | {"XDG_CACHE_HOME": str(tmp_path)}
        subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
        return sorted(tmp_path.rglob("*-cache"))

    first, second, sound = entries()
    written = sound.stat().st_mtime_ns
    for entry in (first, second):
        entry.write_bytes(entry.read_bytes()[:20])
    assert entries() == [first, second, sound]
    assert min(first.stat().st_size, second.stat().st_size) > 20
    assert sound.stat().st_mtime_ns == written


def test_the_entries_that_were_used_last_stay(tmp_path, monkeypatch):
    for name, used in {"a": 3, "b": 1, "c": 2}.items():
        (tmp_path / f"{name}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}-cache", (used, 1))
    (tmp_path / ".checked").touch()
    monkeypatch.setattr(compile_cache, "_MOST_BYTES", 25)
    compile_cache._tidy(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*-cache")) == ["a-cache", "c-cache"]
