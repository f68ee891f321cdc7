"""The doctor's checks, and their results with what a bug report needs."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fl_jax.cores import core_count, has_nvidia_gpu
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.federated.builder import federated_averaging
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.models import fused_attention
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.privacy.clipping import PerLayerClip
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.privacy.secrecy import known_secret
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.log_mel import Hops, log_mel, with_log_mels
from fl_jax.training.circumstances import software
from fl_jax.training.doctor import public_models
from fl_jax.training.doctor.trial_round import mean_updates, on_one_cpu

log = logging.getLogger(__name__)

_VARIABLES = ("XLA_FLAGS", "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE")
_WEIGHTS = 2**18
# Words in one shape, and sentences in lanes.
_SIDE_BY_SIDE = ["speed.clients_per_chunk=2", "model.blocks=2", "model.dropout=0.1"]
# Packed rows, through the loop over blocks. Without clipping, several devices share a long client.
_ALONE = [
    *("speed.clients_per_chunk=1", "client.unit=seconds", "client.batch_size=12"),
    *("model.blocks=5", "model.heads=2", "model.mlp=64", "model.dtype=bfloat16"),
    "clipping.kind=none",
]
_FUSED = ["model.attention=cudnn", "model.dropout=0"]


class Check(NamedTuple):
    """It gives a relative error, which must stay within the limit."""

    name: str
    error: Callable[[], float]
    limit: float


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


def checks_for(placement: Placement) -> Iterator[Check]:
    def round_error(overrides: Sequence[str]) -> float:
        return _relative_error(*mean_updates(placement, overrides))

    def side_by_side() -> float:
        with jax.default_matmul_precision("highest"):  # A GPU's default is TF32.
            return round_error(_SIDE_BY_SIDE)

    yield Check("a round in float32, with clients side by side", side_by_side, 0.005)
    alone = [*_ALONE, "model.width=384", "model.dropout=0.1"]
    yield Check("a round in bfloat16, a client at a time", lambda: round_error(alone), 0.1)
    if widest := fused_attention.widest_head(placement.device):
        fused = [*_ALONE, f"model.width={2 * min(widest, 192)}", *_FUSED]
        yield Check("the same with cuDNN attention", lambda: round_error(fused), 0.1)
    for family in public_models.FAMILIES:
        tuning = Tuning(dtype="bfloat16", fused_attention=bool(widest) and family != "w2v-BERT")
        name = f"{family}'s gradient in bfloat16{', with cuDNN attention' * tuning.fused_attention}"
        yield Check(name, functools.partial(_public_error, placement, family, tuning), 0.1)
    yield Check("a clipped update's norm", functools.partial(_bound_error, placement), 1e-5)
    yield Check("the noise", functools.partial(_noise_error, placement), 1e-4)
    yield Check("log-mel features", _feature_error, 0.002)


def _public_error(placement: Placement, family: str, tuning: Tuning) -> float:
    with on_one_cpu():
        expected = public_models.gradient(family, Tuning())
    with jax.default_device(placement.device):
        return _relative_error(public_models.gradient(family, tuning), expected)


def _mean_update(placement: Placement, gradient: np.ndarray, noise: float) -> np.ndarray:
    """Of a round in which one client has that gradient, and the bound is 1."""
    algorithm = federated_averaging(
        lambda weights, batch, key: jnp.sum(weights * batch),
        client_optimizer=optax.sgd(1.0),
        server_optimizer=optax.sgd(1.0),
        cohort_size=1,
        clipping=PerLayerClip(1.0),
        noise=GaussianNoise(noise),
        secret=known_secret(0),
        mesh=placement.mesh,
    )
    state = algorithm.init(np.zeros(_WEIGHTS, "float32"))
    cohort = Cohort(gradient[None, None].astype("float32"), np.ones((1, 1), bool))
    return -np.asarray(algorithm.round(state, cohort, jax.random.key(1))[0].params, float)


def _bound_error(placement: Placement) -> float:
    """TF32 or bfloat16 would round every one of these values the same way."""
    update = _mean_update(placement, np.full(_WEIGHTS, 1.0004), noise=0)
    return abs(float(np.linalg.norm(update)) - 1)


def _noise_error(placement: Placement) -> float:
    """Against the same round on one CPU."""
    cpu = Placement.over(Mesh(jax.devices("cpu")[:1], "cpu"))
    found, expected = (_mean_update(x, np.zeros(_WEIGHTS), 1.0) for x in (placement, cpu))
    return _relative_error(found, expected)


def _feature_error() -> float:
    audio = np.random.default_rng(0).integers(-3000, 3000, 16_000) / np.float32(2**15)
    front_end = Hops(stride=3)
    batch = Batch.of_rows([front_end(audio)], [], Shape(1, 40, 1, 1), front_end)
    features, expected = jax.jit(with_log_mels, static_argnums=1)(batch, 3).features, log_mel(audio)
    return _relative_error(np.asarray(features[0, : len(expected)], float), expected)


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
