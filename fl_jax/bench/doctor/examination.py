"""Runs the checks, and gathers what a bug report needs."""

import logging
import math
import os
from typing import Any

from fl_jax.bench.cost import matmul_rate
from fl_jax.bench.doctor.checks import Check, checks_for
from fl_jax.federated.placement import Placement
from fl_jax.federated.processes import core_count
from fl_jax.training.run_record import environment

log = logging.getLogger(__name__)

_VARIABLES = ("XLA_FLAGS", "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE")


def examine() -> dict[str, Any]:
    placement = Placement.on_first(None)
    results = [_result(check) for check in checks_for(placement)]
    return {
        "passed": all(result["passed"] for result in results),
        "checks": results,
        "operations_per_second": {
            dtype: _rate(placement, dtype) for dtype in ("float32", "bfloat16")
        },
        **environment(placement),
        "backend": " ".join(placement.device.client.platform_version.split()),
        "memory_bytes_per_device": (placement.device.memory_stats() or {}).get("bytes_limit"),
        "cores": core_count(),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _result(check: Check) -> dict[str, Any]:
    log.info("Checking %s.", check.name)
    result = {"name": check.name, "passed": False, "error": None, "limit": check.limit}
    try:
        error = check.error()
    except Exception as failure:  # What new hardware raises is the very thing to report.
        return result | {"failure": f"{type(failure).__name__}: {failure!s:.500}"}
    if not math.isfinite(error):
        return result | {"failure": "the result holds NaN or infinity"}
    return result | {"passed": error <= check.limit, "error": error}


def _rate(placement: Placement, dtype: str) -> float | None:
    """None on a device that cannot even multiply, whose failed checks say why."""
    try:
        return matmul_rate(placement, dtype)
    except RuntimeError:
        return None
