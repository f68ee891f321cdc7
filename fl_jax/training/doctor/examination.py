"""The doctor's checks, and their results with what a bug report needs."""

import contextlib
import dataclasses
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
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.config.parts import assembly
from fl_jax.config.settings import Config
from fl_jax.cores import core_count, has_nvidia_gpu
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.federated.builder import federated_averaging
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.models import fused_attention
from fl_jax.models.pretrained.pretrained_model import Tuning
from fl_jax.privacy.clipping import PerLayerClip
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.privacy.secrecy import known_secret
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.log_mel import Hops, log_mel, with_log_mels
from fl_jax.training.bench.plain_loop import plain_training, whole_batch
from fl_jax.training.bench.workloads import TOKENIZER, Workload
from fl_jax.training.circumstances import software
from fl_jax.training.doctor import public_models
from fl_jax.trees.layers import named_leaves
from fl_jax.trees.stacks import unstack

log = logging.getLogger(__name__)

_VARIABLES = ("XLA_FLAGS", "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE")
_WEIGHTS = 2**18

# The trial round's.
_BOUND = 0.005
_SETTINGS = {
    "client.learning_rate": 2e-5,
    "client.clip_norm": None,
    "server.optimizer": "sgd",
    "server.learning_rate": 1.0,
    "clipping.bound": _BOUND,
    "speed.shapes": 1,
    "speed.features": "device",
}
_WITHOUT_NOISE = ["clipping.kind=global", "privacy.noise_multiplier=0", "client.steps=null"]
_CHARACTERS_PER_SECOND = 8
# Of the plain loop's rows, each of which holds any one utterance.
_POSITIONS, _LABELS = 180, 48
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
    round_error = functools.partial(_round_error, placement)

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


def _speakers(count: int) -> list[np.ndarray]:
    """One with many sentences, and then in turn those with words and those with a few sentences."""
    rng = np.random.default_rng(0)
    own = [rng.uniform(0.6, 1.3, 4) if k % 2 else rng.uniform(2.1, 5.3, 5) for k in range(count)]
    return [rng.uniform(2.1, 5.3, 24), *own[1:]]


def _round_error(placement: Placement, overrides: Sequence[str]) -> float:
    """Of the mean update of an epoch of four clients for each device, taken as a run takes it."""
    workload = Workload(_SETTINGS, 4 * placement.size, 1, 3, _speakers, _CHARACTERS_PER_SECOND)
    config = workload.config([*_WITHOUT_NOISE, "client.epochs=1", *overrides])
    model, key = assembly.build_model(config, TOKENIZER), jax.random.key(0)
    feed = workload.feed(config, model, placement)
    with on_one_cpu():
        params = jax.device_get(model.init(jax.random.key(0)))
    list(feed.waves(0, WaveCounts()))  # From then on, the devices keep the speech.
    waves = map(placement.shard, feed.waves(0, WaveCounts()))
    state, _ = feed.algorithm.stream_round(feed.algorithm.init(model.for_round(params)), waves, key)
    found = _flat(params) - _flat(unstack(state.params))
    return _relative_error(found, _by_plain_loop(config, feed.cohorts.batcher, params))


def _by_plain_loop(config: Config, batcher: Batcher, params: PyTree) -> np.ndarray:
    """In float32 on one CPU: a step at a time, a row for each utterance."""
    settings = dataclasses.replace(config.model, dtype="float32", attention="plain")
    model = assembly.build_model(dataclasses.replace(config, model=settings), TOKENIZER)
    steps = batcher.batches(np.arange(config.cohort_size), round_number=0)
    examples = np.split(steps.examples, ragged.starts(steps.counts)[1:])
    shape = Shape(int(steps.counts.max()), _POSITIONS, 1, _LABELS)
    bound, total = np.inf if config.clipping.kind == "none" else _BOUND, 0 * _flat(params)
    with on_one_cpu():
        train = plain_training(config, model, params)
        key = round_key(jax.random.key(0), Purpose.LOCAL_TRAINING, 0)
        for client in range(config.cohort_size):
            own = np.flatnonzero(steps.owners == client)
            batches = (whole_batch(batcher.utterances, examples[x], model, shape) for x in own)
            update = _flat(params) - _flat(train(batches, jax.random.fold_in(key, client)))
            total += update * min(1.0, bound / float(np.linalg.norm(update)))
    return total / config.cohort_size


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


@contextlib.contextmanager
def on_one_cpu() -> Iterator[None]:
    """What is computed within it takes a CPU's branches, and runs there."""
    cpu = Placement.over(Mesh(jax.devices("cpu")[:1], "cpu"))
    with jax.default_device(cpu.device), cpu.tracing():
        yield


def _flat(params: PyTree) -> np.ndarray:
    leaves = named_leaves(params)
    return np.concatenate([np.asarray(leaves[name], float).ravel() for name in sorted(leaves)])
