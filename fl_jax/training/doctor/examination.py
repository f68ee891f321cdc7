"""Runs the checks, and gathers what a bug report needs."""

import logging
import math
import os
from typing import Any

import jax

from fl_jax.cores import core_count, has_nvidia_gpu
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.training.circumstances import software
from fl_jax.training.doctor.checks import Check, checks_for

log = logging.getLogger(__name__)

_VARIABLES = ("XLA_FLAGS", "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE")


def examine() -> dict[str, Any]:
    found = software() | {
        "cores": core_count(),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    try:
        placement = _start_devices()
    except Exception as failure:
        check = {"name": "starting the devices", "passed": False, "failure": _described(failure)}
        return {"passed": False, "checks": [check], "operations_per_second": {}, **found}
    results = [_result(check) for check in checks_for(placement)]
    return {
        "passed": all(result["passed"] for result in results),
        "checks": results,
        "operations_per_second": {
            dtype: _rate(placement, dtype) for dtype in ("float32", "bfloat16")
        },
        "devices": placement.size,
        "device_kind": placement.device.device_kind,
        "backend": " ".join(placement.device.client.platform_version.split()),
        "memory_bytes_per_device": (placement.device.memory_stats() or {}).get("bytes_limit"),
        **found,
    }


def _start_devices() -> Placement:
    """With the CPU too, on which the checks' plain versions run."""
    asked, placement = jax.config.values["jax_platforms"], Placement.on_first(None)
    if placement.is_cpu and asked and not asked.startswith("cpu"):
        raise RuntimeError(f"JAX found no device of the platform {asked}")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if placement.is_cpu and not asked and has_nvidia_gpu() and not is_hidden:
        raise RuntimeError(
            "This machine has an NVIDIA GPU, but JAX has fallen back to the CPU. Install its CUDA "
            'support with `pip install ".[cuda]"`, or set JAX_PLATFORMS=cpu to check the CPU.'
        )
    use_compile_cache()
    return placement


def _result(check: Check) -> dict[str, Any]:
    log.info("Checking %s.", check.name)
    result = {"name": check.name, "passed": False, "error": None, "limit": check.limit}
    try:
        error = check.error()
    except Exception as failure:  # What new hardware raises is the very thing to report.
        return result | {"failure": _described(failure)}
    if not math.isfinite(error):
        return result | {"failure": "the result holds NaN or infinity"}
    return result | {"passed": error <= check.limit, "error": error}


def _described(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure!s:.500}"


def _rate(placement: Placement, dtype: str) -> float | None:
    """None on a device that cannot even multiply, whose failed checks say why."""
    try:
        return placement.matmul_rate(dtype)
    except RuntimeError:
        return None
