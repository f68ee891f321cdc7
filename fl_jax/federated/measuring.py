"""The round once more, recording the norms in every client's layers."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.federated.aggregation import Added, sum_rows
from fl_jax.federated.client import LocalState
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.placement import jit_on
from fl_jax.federated.round import FederatedAveraging, ServerState
from fl_jax.federated.streaming import WaveSummer
from fl_jax.privacy.clipping import Enforced
from fl_jax.trees.layers import layer_names
from fl_jax.trees.norms import layer_norms, widen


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
        self._algorithm, self._direction = algorithm, direction
        aggregation = algorithm.aggregation
        self.clipping, self.trained = aggregation.clipping, aggregation.training.trained
        self.noise_multiplier = algorithm.noise.multiplier if algorithm.noise else 0.0
        self.cohort_size = algorithm.cohort_size
        watched = optax.chain(_watch_gradients(), aggregation.training.optimizer)
        training = dataclasses.replace(aggregation.training, optimizer=watched)
        self._sum_waves = WaveSummer(
            dataclasses.replace(aggregation, training=training, observe=_client_norms)
        )
        self._jitted_server_norms = jit_on(algorithm.mesh, self._server_norms)

    def __call__(self, state: ServerState, waves: Iterable[Cohort], key: PRNGKeyArray) -> Measured:
        training_key = self._algorithm.training_key(state, key)
        added = self._sum_waves(state.params, waves, training_key)
        server = jax.device_get(self._jitted_server_norms(state, added.sums, key))
        return Measured(*self._by_client(added, len(server.weights)), server)

    def _server_norms(self, state: ServerState, sums: PyTree, key: PRNGKeyArray) -> ServerNorms:
        total, weights = sum_rows(sums), self.trained(state.params)
        mean = self._algorithm.noisy_mean(state, total, key)
        direction, _ = self._direction.update(mean, state.optimizer_state, weights)
        return ServerNorms(*map(layer_norms, (weights, total, direction)))

    def _by_client(self, added: Added, layers: int) -> tuple[np.ndarray, ClientNorms]:
        # One client of padding, so that no process has an empty list.
        parts = [(np.zeros(1, "uint32"), ClientNorms(np.zeros(1, int), *np.zeros((5, 1, layers))))]
        for ids, norms in jax.device_get(added.records):
            rows = len(norms.steps)  # More than the ids, where the devices needed padding.
            parts.append((np.resize(np.asarray(ids, "uint32"), rows), norms))
        found = jax.tree.map(lambda *rows: np.concatenate(rows), *parts)
        if self._algorithm.mesh.is_multi_process:
            found = jax.tree.map(_from_every_process, found)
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
        jnp.where(enforced.usable, local.steps, 0),
        seen.norm_sum / jnp.maximum(local.steps, 1),
        seen.largest_norm,
        *map(layer_norms, (seen.total, update, enforced.update)),
    )


def _from_every_process(rows: np.ndarray) -> np.ndarray:
    most = int(multihost_utils.process_allgather(np.int32(len(rows))).max())
    padded = np.zeros((1 << most.bit_length(), *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return multihost_utils.process_allgather(padded, tiled=True)
