"""What a compilation leaves behind."""

import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap no other test has used.
PROGRAM = """
import pathlib, resource, jax
from fl_jax.execution import compiling

def resident_mb():
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20

jax.jit(lambda x: x * 2)(1.0)
compiling._LONG_SECONDS = 0
blocks = [b"x" * 50_000 for _ in range(6000)]
blocks = blocks[::100]  # Those that are left pin the rest.
before = resident_mb()
with compiling.releasing_compiler_memory():
    jax.jit(lambda x: x + 1)(1.0)
print(before - resident_mb())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked")
def test_freed_memory_goes_back_to_the_system():
    assert float(subprocess.check_output([sys.executable, "-c", PROGRAM])) > 200
