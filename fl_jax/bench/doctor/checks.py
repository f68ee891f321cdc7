"""Each check gives a relative error, which must stay within its limit."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fl_jax.bench.doctor.trial_round import TrialRound
from fl_jax.execution.placement import Placement
from fl_jax.federated.builder import federated_averaging
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.privacy.clipping import PerLayerClip
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.privacy.secrecy import known_secret
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.device_log_mel import Hops, with_log_mels
from fl_jax.speech.log_mel import log_mel

_WEIGHTS = 2**18


class Check(NamedTuple):
    name: str
    error: Callable[[], float]
    limit: float


def checks_for(placement: Placement) -> Iterator[Check]:
    trial = functools.cache(lambda: TrialRound(placement))

    def round_error(width: int, **architecture: str) -> float:
        return _relative_error(trial().on_devices(width, **architecture), trial().by_plain_loop)

    def exact_round_error() -> float:
        with jax.default_matmul_precision("highest"):  # A GPU's default is TF32.
            return round_error(width=1)

    yield Check("a round in float32", exact_round_error, 0.005)
    in_bfloat16 = functools.partial(round_error, width=2, dtype="bfloat16")
    yield Check("a round in bfloat16, two clients at a time", in_bfloat16, 0.1)
    if _has_fused_attention(placement):
        yield Check("the same with cuDNN attention", lambda: in_bfloat16(attention="cudnn"), 0.1)
    yield Check("a clipped update's norm", functools.partial(_bound_error, placement), 1e-5)
    yield Check("the noise", functools.partial(_noise_error, placement), 1e-4)
    yield Check("log-mel features", _feature_error, 0.002)


def _has_fused_attention(placement: Placement) -> bool:
    """cuDNN's needs an NVIDIA GPU of the Ampere generation or later."""
    generation = str(getattr(placement.device, "compute_capability", "")).partition(".")[0]
    return generation.isdecimal() and int(generation) >= 8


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
    batch = Batch.empty((), Shape(1, 40, 1, 1), front_end)
    batch.fill((0,), [(front_end(audio), np.ones(1), 0)], front_end.stride, front_end.overhang)
    features, expected = jax.jit(with_log_mels, static_argnums=1)(batch, 3).features, log_mel(audio)
    return _relative_error(np.asarray(features[0, : len(expected)], float), expected)


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
