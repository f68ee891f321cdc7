"""The benchmark's baseline: the round as a Python loop over clients and steps, on one device."""

import time

import jax
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.config.settings import Config
from fl_jax.models.ctc_model import SpeechTask
from fl_jax.privacy.clipping import enforce
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.speech.batch import Batch
from fl_jax.training.assembly import build_clipping
from fl_jax.training.optimizers import build_optimizer


def time_plain_round(config: Config, task: SpeechTask, batches: Batch) -> float:
    """Seconds for a round after compilation, in which every client has the first of `batches`."""
    client = build_optimizer("client", config.client, config.client.learning_rate)
    server = build_optimizer("server", config.server, config.server.learning_rate)
    clipping = build_clipping(config.clipping)
    noise = GaussianNoise(config.privacy.noise_multiplier or 0)

    @jax.jit
    def step(params: PyTree, state: PyTree, batch: Batch, key: PRNGKeyArray) -> PyTree:
        key, next_key = jax.random.split(key)
        gradient, _ = jax.grad(task.loss, has_aux=True)(params, batch, key)
        updates, state = client.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, next_key

    @jax.jit
    def add(total: PyTree, start: PyTree, end: PyTree) -> PyTree:
        return optax.tree.add(total, enforce(clipping, optax.tree.sub(start, end))[0])

    @jax.jit
    def server_step(params: PyTree, total: PyTree, key: PRNGKeyArray) -> PyTree:
        total = noise.add_to(total, config.clipping.bound, key)
        mean = optax.tree.scale(1 / config.cohort_size, total)
        return optax.apply_updates(params, server.update(mean, server.init(params), params)[0])

    def timed(clients: int) -> float:
        start, key = time.perf_counter(), jax.random.key(0)
        total = optax.tree.zeros_like(params)
        for _ in range(clients):
            local, state = params, client.init(params)
            for batch in zip(*(part[0] for part in batches), strict=True):
                local, state, key = step(local, state, Batch(*batch), key)
            total = add(total, params, local)
        jax.block_until_ready(server_step(params, total, key))
        return time.perf_counter() - start

    params = task.init(jax.random.key(0))
    timed(1)
    return sorted(timed(config.cohort_size) for _ in range(3))[1]
