import os
import subprocess
import sys

PROGRAM = """
import jax
from fl_jax.execution.compile_cache import use_compile_cache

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
    first.with_name(first.name.replace("-cache", "-atime")).unlink()
    assert entries() == [first, second, sound]
    assert min(first.stat().st_size, second.stat().st_size) > 20
    assert sound.stat().st_mtime_ns == written
