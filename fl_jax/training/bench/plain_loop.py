"""The benchmark's baseline: the round as a Python loop over clients and steps, on one device."""

import time

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.config.parts.optimizers import build_optimizer
from fl_jax.config.settings import Config
from fl_jax.data.utterances import Utterances
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.plan import private_sum_of
from fl_jax.privacy.private_sum import Received
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.front_end import position_count
from fl_jax.training.bench.workloads import plan_of
from fl_jax.trees.parts import trained_part, with_frozen


def whole_batch(
    speech: Utterances, indices: np.ndarray, model: SpeechModel, shape: Shape | None = None
) -> Batch:
    """A row for each of these utterances, padded to `shape` or else to the longest."""
    front_end = model.front_end
    features = speech.features(front_end, indices.tolist())
    targets = [model.tokenizer.encode(model.tokenizer.target(speech.written(i))) for i in indices]
    positions = position_count(max(map(len, features.values())), front_end.stride)
    shape = shape or Shape(len(indices), positions, 1, max(map(len, targets)))
    batch = Batch.empty((), shape, front_end)
    for row, (index, own) in enumerate(zip(indices.tolist(), targets, strict=True)):
        batch.fill((row,), [(features[index], own, row)], front_end.stride)
    return batch


def time_plain_round(config: Config, model: SpeechModel, batch: Batch) -> float:
    """Seconds for a round after compilation, in which every step of every client is `batch`."""
    client = build_optimizer("client", config.client, config.client.learning_rate)
    server = build_optimizer("server", config.server, config.server.learning_rate)
    private_sum = private_sum_of(plan_of(config))

    @jax.jit
    def step(
        params: PyTree, state: PyTree, whole: PyTree, batch: Batch, key: PRNGKeyArray
    ) -> PyTree:
        key, next_key = jax.random.split(key)
        gradient = jax.grad(lambda own: model.loss(with_frozen(own, whole), batch, key)[0])(params)
        updates, state = client.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, next_key

    @jax.jit
    def add(total: PyTree, start: PyTree, end: PyTree) -> PyTree:
        return optax.tree.add(total, private_sum.clip(optax.tree.sub(start, end), None).update)

    @jax.jit
    def server_step(params: PyTree, total: PyTree, key: PRNGKeyArray) -> PyTree:
        mean, _ = private_sum.release(Received(total), params, private_sum.init(params), key)
        return optax.apply_updates(params, server.update(mean, server.init(params), params)[0])

    def timed(clients: int) -> float:
        start, key = time.perf_counter(), jax.random.key(0)
        total = optax.tree.zeros_like(params)
        for _ in range(clients):
            local, state = params, client.init(params)
            for _ in range(config.client.steps or 1):
                local, state, key = step(local, state, whole, batch, key)
            total = add(total, params, local)
        jax.block_until_ready(server_step(params, total, key))
        return time.perf_counter() - start

    whole = jax.device_put(model.init(jax.random.key(0)))
    params = trained_part(whole, model.frozen)
    timed(1)
    return sorted(timed(config.cohort_size) for _ in range(3))[1]
