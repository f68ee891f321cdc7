"""Matrix products, whose count and rate set the least time that the hardware allows."""

import collections
import time
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.batch import Shape


def operations_of(model: SpeechModel, steps: Iterable[Shape]) -> float:
    counts = collections.Counter((shape.rows, shape.positions) for shape in steps)
    return float(sum(count * model.step_operations(*sizes) for sizes, count in counts.items()))


def matmul_rate(placement: Placement, dtype: str) -> float:
    """Operations a second of all devices together, in large matrix products."""
    own = placement.local
    size = 1536 if own.is_cpu else 8192
    x = own.shard(jax.random.normal(jax.random.key(0), (own.size * size, size), dtype))
    y = jax.random.normal(jax.random.key(1), (size, size), dtype)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        jnp.matmul(x, y).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return placement.size * 2 * size**3 / min(seconds)
