"""What can change a round's sum, although the experiment stays the same.

Two different sums must never get the same noise, so a run's secret follows all of this. To name
too much here is harmless: the run then goes on with other noise, at the same ε.
"""

import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

from fl_jax.config import plugins
from fl_jax.config.settings import Config
from fl_jax.cores import core_count
from fl_jax.execution.placement import Placement
from fl_jax.runs.software import PACKAGES, own_code, software

_JAX_OPTIONS = ("default_matmul_precision", "enable_x64", "threefry_partitionable")


def circumstances(config: Config, placement: Placement) -> dict[str, Any] | None:
    """None where nothing ensures the same sums.

    An accelerator tunes its kernels at each start, and a user's code may depend on anything.
    """
    if not placement.is_cpu or _has_users_part(config):
        return None
    speed, model = config.speed, config.model
    return {
        "speed": [speed.clients_per_chunk, speed.shapes, speed.features, speed.disk_cache_gb],
        "model": [model.remat, model.attention],
        "devices": [placement.replicas, placement.devices_per_client],
        "installation": _installation(),
    }


def _installation() -> list[object]:
    options = [os.getenv("XLA_FLAGS"), *(jax.config.values[f"jax_{x}"] for x in _JAX_OPTIONS)]
    versions = [platform.python_version(), software()["packages"], own_code()]
    return [core_count(), _processor(), versions, options]


def _processor() -> list[str]:
    """Its model and its instructions, for which XLA compiles."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return sorted({x for x in lines if x.startswith(("model name", "flags", "Features"))})


def _has_users_part(config: Config) -> bool:
    """One from outside the packages whose versions are known."""
    kinds = (config.model.custom, config.clipping.kind, config.aggregator.kind)
    names = (*kinds, config.client.optimizer, config.client.correction, config.server.optimizer)
    packages = {re.split("[.:]", x)[0] for x in names if x and plugins.is_import_path(x)}
    return not packages <= {name.replace("-", "_") for name in PACKAGES}
