"""What a round costs: operations, memory, and the least time that the hardware allows."""

import contextlib
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.federated.placement import own_part, shard
from fl_jax.models.recognizer.layers import KERNEL
from fl_jax.speech.features import MELS


def step_operations(config: Config, parameters: int, rows: int, positions: int) -> float:
    """The floating-point operations of one local step's matrix products, without dropped blocks."""
    model = config.model
    if model.custom:
        return 6 * parameters * rows * positions
    blocks, width, mlp = model.size
    front_end, block = KERNEL * MELS * 2 * width, 4 * width**2 + 2 * width * mlp
    rest = parameters - front_end - blocks * block
    kept = blocks * (1 - model.layer_drop) * (block + 2 * positions * width)
    # Forward, and backward to weights and to inputs; the features need no gradient.
    return rows * positions * (4 * front_end + 6 * (kept + rest))


def matmul_rate(mesh: Mesh, dtype: str) -> float:
    """Operations a second of all devices together, in large matrix products."""
    own = own_part(mesh)
    size = 1536 if own.devices.flat[0].platform == "cpu" else 8192
    x = shard(jax.random.normal(jax.random.key(0), (own.size * size, size), dtype), own)
    y = jax.random.normal(jax.random.key(1), (size, size), dtype)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        jnp.matmul(x, y).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return mesh.size * 2 * size**3 / min(seconds)


@contextlib.contextmanager
def explained_failures(config: Config) -> Iterator[None]:
    """Turns running out of memory, and losing another process, into a remedy."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error)
        if (
            isinstance(error, MemoryError)
            or "RESOURCE_EXHAUSTED" in text
            or "Out of memory" in text
        ):
            remedies = ["lower client.batch_size"]
            if not config.model.remat:
                remedies.insert(0, "set model.remat=true")
            if config.speed.clients_per_chunk != 1:
                remedies.insert(0, "lower speed.clients_per_chunk (down to 1)")
            raise UsageError(
                f"Out of memory. Try, in this order: {'; '.join(remedies)}.\n"
                "To resume with another setting, give the same `out`. `--dry-run` shows the need."
            ) from error
        if "Gloo" in text or "NCCL" in text:
            raise UsageError(
                f"Lost touch with another process ({text.splitlines()[0]:.150}).\n"
                "Start every process again with the same command to resume."
            ) from error
        raise
