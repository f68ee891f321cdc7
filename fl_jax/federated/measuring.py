"""The round once more, recording the norms in every client's layers."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.execution.for_each_client import Executor, across_processes
from fl_jax.execution.wave import AnyWave, Participant
from fl_jax.federated.algorithm import Algorithm
from fl_jax.federated.client import Broadcast, LocalState
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.metrics import Contribution, RoundMetrics
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import Rates, RoundInputs, ServerOptimizer, ServerState, described
from fl_jax.trees.axes import take
from fl_jax.trees.layers import layer_names
from fl_jax.trees.norms import layer_norms, widen
from fl_jax.trees.parts import part_like


class ClientNorms(NamedTuple):
    """Norms of [clients, layers], for the clients whose updates were finite.

    Attributes:
      ids, steps: [clients].
      gradient, largest_gradient: The mean and the largest over local steps, before local clipping.
      gradient_sum: ‖G‖, where G is the sum of those gradients.
      update, clipped: ‖Δ‖ before and after clipping.
    """

    ids: Any
    steps: Any
    gradient: Any
    largest_gradient: Any
    gradient_sum: Any
    update: Any
    clipped: Any


class ServerNorms(NamedTuple):
    """Norms of [layers]: the weights, the cohort's sum before noise, and the direction u."""

    weights: Any
    signal: Any
    direction: Any


class Measured(NamedTuple):
    clients: ClientNorms
    server: ServerNorms


class MeasuringRound:
    """A copy of an algorithm's round that is compiled apart, and returns no state.

    So it cannot change a result, even by rounding, and a run that never calls it pays nothing.
    """

    def __init__(
        self, trainer: FederatedAveraging, direction: optax.GradientTransformation
    ) -> None:
        self._trainer, algorithm, executor = trainer, trainer.algorithm, trainer.executor
        optimizer = algorithm.training.optimizer
        watched = described(
            optax.chain(_watch_gradients(), optimizer), (_watch_gradients, optimizer)
        )
        training = dataclasses.replace(algorithm.training, optimizer=watched)
        program = _Measuring(**vars(dataclasses.replace(algorithm, training=training)))
        self._executor = Executor(program, executor.placement, executor.clients_per_chunk)
        norms = functools.partial(_server_norms, algorithm, ServerOptimizer(direction, False))
        self._jitted_server_norms = trainer.placement.jit(norms)

    def __call__(
        self, state: ServerState, waves: Iterable[Cohort | AnyWave], key: PRNGKeyArray
    ) -> Measured:
        trainer = self._trainer
        sent = trainer.placement.local_copy(trainer.broadcast(state, key))
        records: list[ClientNorms] = []
        own = self._executor(sent, trainer.as_waves(waves, state), state.clients, records.append)
        totals = across_processes(own, trainer.placement)
        keys = (key, trainer.noise_keys.uncounted().of_round(state, key))
        server = jax.device_get(self._jitted_server_norms(trainer.trained(state), totals, *keys))
        return Measured(self._by_client(records, len(server.weights)), server)

    def _by_client(self, records: list[ClientNorms], layers: int) -> ClientNorms:
        # One client of padding, so that no process has an empty list.
        padding = ClientNorms(*np.zeros((2, 1, 1, 1), "uint32"), *np.zeros((5, 1, 1, 1, layers)))
        found = jax.tree.map(
            lambda *parts: np.concatenate([x.reshape(-1, *x.shape[3:]) for x in parts]),
            padding,
            *jax.device_get(records),
        )
        if self._trainer.placement.is_multi_process:
            found = jax.tree.map(self._trainer.placement.gather_arrays, found)
        counted = np.flatnonzero(found.steps)
        return take(found, counted[np.argsort(found.ids[counted], kind="stable")])


def _server_norms(
    algorithm: Algorithm,
    optimizer: ServerOptimizer,
    state: ServerState,
    totals: Contribution | None,
    key: PRNGKeyArray,
    noise_key: PRNGKeyArray,
) -> ServerNorms:
    weights = widen(state.params)
    inputs, private_sum = RoundInputs(key, noise_key, Rates({}, {})), algorithm.private_sum
    sent = algorithm.broadcast(state, key, inputs.rates)
    total = Contribution.of_all(totals, private_sum.zeros(weights))
    mean, _ = algorithm.noisy_mean(state, sent, total, inputs)
    metrics = RoundMetrics.of(total.tally, algorithm.bytes_per_client(weights))
    direction, _ = optimizer.updates(mean, state.optimizer_state, weights, metrics)
    signal = private_sum.decode(algorithm.weighed(total).update, sent.terms, weights)
    return ServerNorms(*map(layer_norms, (weights, signal, direction)))


class _Measuring(Algorithm):
    def finish(
        self, sent: Broadcast, own: LocalState, client: Participant
    ) -> tuple[Contribution, ClientNorms]:
        update, (seen, _) = self.training.update(sent, own), own.optimizer_state
        contribution, clipped, _ = self.outcome(sent, own, client)
        shared = set(layer_names(update))
        is_shared = np.array([name in shared for name in layer_names(own.params)])
        return contribution, ClientNorms(
            ids=client.id,
            steps=jnp.where(clipped.usable, own.steps, 0),
            gradient=seen.norm_sum[is_shared] / jnp.maximum(own.steps, 1),
            largest_gradient=seen.largest_norm[is_shared],
            gradient_sum=layer_norms(part_like(update, seen.total)),
            update=layer_norms(update),
            clipped=layer_norms(clipped.update),
        )


class _Gradients(NamedTuple):
    total: PyTree
    norm_sum: Array
    largest_norm: Array


def _watch_gradients() -> optax.GradientTransformation:
    def init(params: PyTree) -> _Gradients:
        zeros = jnp.zeros(len(layer_names(params)), "float32")
        return _Gradients(optax.tree.zeros_like(widen(params)), zeros, zeros)

    def update(gradient: PyTree, seen: _Gradients, params: PyTree = None) -> PyTree:
        norms, total = layer_norms(gradient).astype("float32"), optax.tree.add(seen.total, gradient)
        largest = jnp.maximum(seen.largest_norm, norms)
        return gradient, _Gradients(total, seen.norm_sum + norms, largest)

    return optax.GradientTransformation(init, update)
