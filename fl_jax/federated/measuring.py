"""The round once more, recording the norms in every client's layers."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.federated.client import LocalState
from fl_jax.federated.metrics import RoundMetrics, Tally
from fl_jax.federated.noise_keys import KeyWords
from fl_jax.federated.ragged import Wave
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import Memory, ServerOptimizer, ServerState
from fl_jax.federated.streaming import SummedWaves, WaveSummer
from fl_jax.privacy.enforcement import Enforced
from fl_jax.trees.layers import layer_names
from fl_jax.trees.norms import layer_norms, widen
from fl_jax.trees.rows import sum_rows


class ClientNorms(NamedTuple):
    """Norms of [clients, layers], for the clients whose updates were finite.

    Attributes:
      steps: [clients].
      gradient, largest_gradient: The mean and the largest over local steps, before local clipping.
      gradient_sum: ‖G‖, where G is the sum of those gradients.
      update, clipped: ‖Δ‖ before and after clipping.
    """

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
    client_ids: np.ndarray
    clients: ClientNorms
    server: ServerNorms


class MeasuringRound:
    """A copy of an algorithm's round that is compiled apart, and returns no state.

    So it cannot change a result, even by rounding, and a run that never calls it pays nothing.
    """

    def __init__(
        self, algorithm: FederatedAveraging, direction: optax.GradientTransformation
    ) -> None:
        self._algorithm, aggregation = algorithm, algorithm.aggregation
        self._direction = ServerOptimizer(direction, is_private=False)
        self._placement, self._trained = aggregation.placement, aggregation.training.trained
        watched = optax.chain(_watch_gradients(), aggregation.training.optimizer)
        training = dataclasses.replace(aggregation.training, optimizer=watched)
        self._sum_waves = WaveSummer(
            dataclasses.replace(aggregation, training=training, observe=_client_norms)
        )
        self._jitted_server_norms = self._placement.jit(self._server_norms)

    def __call__(self, state: ServerState, waves: Iterable[Wave], key: PRNGKeyArray) -> Measured:
        summed = self._sum_waves(self._algorithm.broadcast(state, key), waves)
        keys = (key, self._algorithm.noise_key(state, key))
        server = jax.device_get(self._jitted_server_norms(state, summed.sums, summed.tally, *keys))
        ids, clients = self._by_client(summed, len(server.weights))
        return Measured(ids, clients, server)

    def _server_norms(
        self,
        state: ServerState,
        sums: PyTree,
        tally: Tally | None,
        key: PRNGKeyArray,
        noise_key: KeyWords | None,
    ) -> ServerNorms:
        total, weights = sum_rows(sums), widen(self._trained(state.params))
        mean = self._algorithm.noisy_mean(state, total, key, noise_key)
        metrics = RoundMetrics.of(sum_rows(tally))
        direction, _ = self._direction.updates(mean, Memory.of(state).optimizer, weights, metrics)
        return ServerNorms(layer_norms(weights), layer_norms(total), layer_norms(direction))

    def _by_client(self, summed: SummedWaves, layers: int) -> tuple[np.ndarray, ClientNorms]:
        # One client of padding, so that no process has an empty list.
        parts = [(np.zeros(1, "uint32"), ClientNorms(np.zeros(1, int), *np.zeros((5, 1, layers))))]
        for ids, norms in jax.device_get(summed.records):
            if np.ndim(ids) > 1:  # A ragged wave's, by device, stint and place in the chunk.
                norms = ClientNorms(*(part.reshape(-1, *part.shape[3:]) for part in norms))
            rows = len(norms.steps)  # More than the ids, where the devices needed padding.
            parts.append((np.resize(np.asarray(ids, "uint32"), rows), norms))
        found = jax.tree.map(lambda *rows: np.concatenate(rows), *parts)
        if self._placement.is_multi_process:
            found = jax.tree.map(self._placement.gather_rows, found)
        ids, norms = found
        counted = np.flatnonzero(norms.steps)
        in_order = counted[np.argsort(ids[counted], kind="stable")]
        return ids[in_order], ClientNorms(*(part[in_order].astype(float) for part in norms))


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


def _client_norms(local: LocalState, update: PyTree, enforced: Enforced) -> ClientNorms:
    seen, _ = local.optimizer_state
    return ClientNorms(
        steps=jnp.where(enforced.usable, local.steps, 0),
        gradient=seen.norm_sum / jnp.maximum(local.steps, 1),
        largest_gradient=seen.largest_norm,
        gradient_sum=layer_norms(seen.total),
        update=layer_norms(update),
        clipped=layer_norms(enforced.update),
    )
