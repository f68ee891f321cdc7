"""What can change a round's sum, although the experiment stays the same.

Two different sums must never get the same noise, so a run's secret follows all of this. To name
too much here is harmless: the run then goes on with other noise, at the same ε.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import os
import pkgutil
import platform
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from fl_jax.config import plugins
from fl_jax.config.settings import Config
from fl_jax.cores import core_count
from fl_jax.execution.placement import Placement

_PACKAGES = "fl-jax jax jaxlib flax optax dp-accounting jax-privacy numpy scipy".split()  # noqa: SIM905
_JAX_OPTIONS = ("default_matmul_precision", "enable_x64", "threefry_partitionable")
_OWN_SOURCE = Path(__file__).parents[1]
_LIBRARIES = [str(_OWN_SOURCE), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]


def circumstances(config: Config, placement: Placement) -> dict[str, Any] | None:
    """None where nothing ensures the same sums: an accelerator tunes its kernels at each start."""
    code = _users_files(config)
    if not placement.is_cpu or code is None:
        return None
    speed, model = config.speed, config.model
    return {
        "speed": [speed.clients_per_chunk, speed.shapes, speed.features, speed.disk_cache_gb],
        "model": [model.remat, model.attention],
        "devices": placement.size,
        "users_code": _digest(code),
        "installation": _installation(),
    }


def _installation() -> list[object]:
    options = [os.getenv("XLA_FLAGS"), *(jax.config.values[f"jax_{x}"] for x in _JAX_OPTIONS)]
    versions = [platform.python_version(), software()["packages"], _own_code()]
    return [core_count(), _processor(), versions, options]


def software() -> dict[str, Any]:
    packages = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return {
        "python": platform.python_version(),
        "packages": packages,
        "system": platform.platform(),
    }


def _processor() -> list[str]:
    """Its model and its instructions, for which XLA compiles."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return sorted({x for x in lines if x.startswith(("model name", "flags", "Features"))})


@functools.cache
def _own_code() -> str:
    """Researchers edit it, and its version stays the same."""
    return _digest(_OWN_SOURCE.rglob("*.py"))


def _users_files(config: Config) -> set[Path] | None:
    """Those of their own parts, and of what those import. None for code that is in no file."""
    kinds = (config.model.custom, config.clipping.kind, config.aggregator.kind)
    names = (*kinds, config.client.optimizer, config.client.correction)
    paths = [name for name in names if name and plugins.is_import_path(name)]
    waiting = [inspect.getmodule(pkgutil.resolve_name(x)) for x in paths]
    files = set[Path]()
    if not all(_file_of(module) for module in waiting):
        return None
    while waiting:
        module = waiting.pop()
        if module and (file := _file_of(module)) and file not in files:
            files.add(file)
            if not any(file.is_relative_to(folder) for folder in _LIBRARIES):
                waiting += [inspect.getmodule(x) for x in vars(module).values()]
    return files


def _file_of(module: ModuleType | None) -> Path | None:
    name = getattr(module, "__file__", None)
    return Path(name) if name and Path(name).is_file() else None


def _digest(files: Iterable[Path]) -> str:
    """Of their contents, wherever they lie."""
    each = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(each)).hexdigest()
