"""The round as a Python loop over clients and steps: `bench`'s baseline, and `doctor`'s oracle."""

import time
from collections.abc import Callable, Iterable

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
    return Batch.of_rows([features[i] for i in indices.tolist()], targets, shape, front_end)


def plain_training(
    config: Config, model: SpeechModel, whole: PyTree
) -> Callable[[Iterable[Batch], PRNGKeyArray], PyTree]:
    """From a client's batches and key to the trained part of `whole` after its steps."""
    optimizer = build_optimizer("client", config.client, config.client.learning_rate)
    start = trained_part(whole, model.frozen)

    @jax.jit
    def step(
        params: PyTree, state: PyTree, whole: PyTree, batch: Batch, key: PRNGKeyArray, number: int
    ) -> PyTree:
        key = jax.random.fold_in(key, number)
        gradient = jax.grad(lambda own: model.loss(with_frozen(own, whole), batch, key)[0])(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    def train(batches: Iterable[Batch], key: PRNGKeyArray) -> PyTree:
        params, state = start, optimizer.init(start)
        for number, batch in enumerate(batches):
            params, state = step(params, state, whole, batch, key, number)
        return params

    return train


def time_plain_round(config: Config, model: SpeechModel, batch: Batch) -> float:
    """Seconds for a round after compilation, in which every step of every client is `batch`."""
    server = build_optimizer("server", config.server, config.server.learning_rate)
    private_sum, key = private_sum_of(plan_of(config)), jax.random.key(0)
    whole = jax.device_put(model.init(key))
    params, train = trained_part(whole, model.frozen), plain_training(config, model, whole)

    @jax.jit
    def add(total: PyTree, start: PyTree, end: PyTree) -> PyTree:
        return optax.tree.add(total, private_sum.clip(optax.tree.sub(start, end), None).update)

    @jax.jit
    def server_step(params: PyTree, total: PyTree, key: PRNGKeyArray) -> PyTree:
        mean, _ = private_sum.release(Received(total), params, private_sum.init(params), key)
        return optax.apply_updates(params, server.update(mean, server.init(params), params)[0])

    def timed(clients: int) -> float:
        keys = list(jax.random.split(key, clients))
        start, total = time.perf_counter(), optax.tree.zeros_like(params)
        for own in keys:
            total = add(total, params, train([batch] * (config.client.steps or 1), own))
        jax.block_until_ready(server_step(params, total, key))
        return time.perf_counter() - start

    timed(1)
    return sorted(timed(config.cohort_size) for _ in range(3))[1]
