"""The rate of matrix products, which sets the least time that the hardware allows."""

import time

import jax
import jax.numpy as jnp

from fl_jax.execution.placement import Placement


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
