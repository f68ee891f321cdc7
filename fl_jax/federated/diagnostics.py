"""What happens in each layer during a round. docs/method.md defines every figure."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.checks import require_count
from fl_jax.execution.for_each_client import Executor, across_processes
from fl_jax.execution.wave import AnyWave, Participant
from fl_jax.federated.algorithm import Algorithm
from fl_jax.federated.client import Broadcast, LocalState
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.metrics import Contribution, RoundMetrics
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import Rates, RoundInputs, ServerOptimizer, ServerState, described
from fl_jax.privacy.clipping import PerLayerClip
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.axes import take
from fl_jax.trees.layers import layer_names, layer_sizes
from fl_jax.trees.norms import layer_norms, widen
from fl_jax.trees.parts import part_like

Columns = dict[str, np.ndarray]

# A layer that lost less than this share of its norm was only rounded.
_ROUNDING = 1e-5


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


class Diagnostics:
    """Per-layer figures of an algorithm's rounds. They carry no noise, so ε does not cover them.

    They come from a copy of the round that is compiled apart, and returns no state. So they cannot
    change a result, even by rounding, and a run that never asks for them pays nothing.

    Args:
      algorithm: From `federated_averaging`.
      rounds: The bound's T.
      direction: Gives the trust ratio's u from the noisy mean update and the server optimizer's
        state: that optimizer at rate 1, without its own trust ratio. By default u is the mean.
    """

    def __init__(
        self,
        algorithm: FederatedAveraging,
        *,
        rounds: int,
        direction: optax.GradientTransformation | None = None,
    ) -> None:
        require_count("rounds", rounds)
        self._trainer, self._rounds, executor = algorithm, rounds, algorithm.executor
        program = _Measuring.of(algorithm.algorithm)
        self._executor = Executor(program, executor.placement, executor.clients_per_chunk)
        optimizer = ServerOptimizer(direction or optax.identity(), False)
        norms = functools.partial(_server_norms, algorithm.algorithm, optimizer)
        self._jitted_server_norms = algorithm.placement.jit(norms)

    def __call__(
        self,
        state: ServerState,
        cohort: Cohort | Iterable[Cohort | AnyWave],
        key: PRNGKeyArray,
        redrawn: Cohort | Iterable[Cohort | AnyWave] | None = None,
    ) -> dict[str, dict[str, float]]:
        """{layer: {figure: value}} for the round that these arguments make; {} without clients.

        A figure that is not defined, such as the signal-to-noise ratio without noise, is NaN.

        Args:
          state, cohort, key: As for `round`, or for `stream_round`.
          redrawn: The same clients, by `client_ids`, with other minibatches. Ψ needs it.
        """
        trainer, trained = self._trainer, self._trainer.trained(state)
        first, totals = self._train(state, cohort, key)
        if not len(first.ids):
            return {}
        noise_key = trainer.noise_keys.uncounted().of_round(state, key)
        server = jax.device_get(self._jitted_server_norms(trained, totals, key, noise_key))
        second = None
        if redrawn is not None:
            second, _ = self._train(state, redrawn, round_key(key, Purpose.SECOND_DRAW, 0))
        with np.errstate(divide="ignore", invalid="ignore"):
            found = _spread(first) | self._scales(first, server, trained) | _psi(first, second)
            found |= _terms(found, first.steps.mean() / self._rounds)
        return {
            name: {figure: values[layer].item() for figure, values in found.items()}
            for layer, name in enumerate(layer_names(trained.params))
        }

    def _train(
        self, state: ServerState, cohort: Cohort | Iterable[Cohort | AnyWave], key: PRNGKeyArray
    ) -> tuple[ClientNorms, Contribution | None]:
        """The clients' norms and their sums, over all processes."""
        trainer, placement = self._trainer, self._trainer.placement
        sent = placement.local_copy(trainer.broadcast(state, key))
        waves = trainer.as_waves([cohort] if isinstance(cohort, Cohort) else cohort, state)
        # One client of padding, so that no process has an empty list.
        layers = len(layer_names(trainer.trained(state).params))
        records = [ClientNorms(*np.zeros((2, 1, 1, 1), "uint32"), *np.zeros((5, 1, 1, 1, layers)))]
        own = self._executor(sent, waves, state.clients, records.append)
        totals = across_processes(own, placement)
        found = jax.tree.map(
            lambda *parts: np.concatenate([x.reshape(-1, *x.shape[3:]) for x in parts]),
            *jax.device_get(records),
        )
        if placement.is_multi_process:
            found = jax.tree.map(placement.gather_arrays, found)
        counted = np.flatnonzero(found.steps)
        return take(found, counted[np.argsort(found.ids[counted], kind="stable")]), totals

    def _scales(self, clients: ClientNorms, server: ServerNorms, trained: ServerState) -> Columns:
        private_sum, weights = self._trainer.private_sum, trained.params
        bound, sizes = float(self._trainer.bound(trained) or np.nan), layer_sizes(weights)
        if isinstance(private_sum.rule, PerLayerClip):
            bounds = private_sum.rule.layer_bounds(weights)
        else:  # The share of C that the layer takes of its own accord.
            bounds = np.sqrt(np.mean(clients.clipped**2, axis=0))
        deviation = private_sum.update_multiplier * private_sum.inflation(weights) * bound
        noise = deviation * np.sqrt(sizes)
        return {
            "size": sizes,
            "bound": bound * bounds / np.linalg.norm(bounds),
            "weight_norm": server.weights,
            "signal_norm": server.signal / private_sum.cohort_size,
            "noise_norm": noise / private_sum.cohort_size,
            "signal_to_noise": np.where(noise > 0, server.signal / noise, np.nan),
            "trust_ratio": np.where(server.direction > 0, server.weights, np.nan).astype(float)
            / server.direction,
        }


def imbalance(sizes: np.ndarray, update_norms: np.ndarray) -> float:
    """How many times larger a typical weight's update is under `dim` than under global clipping.

    It is the geometric mean over the weights, so it is 1 if all move alike, and never less.
    Layers that do not move are left out, since no rule gives them any signal.
    """
    moves = update_norms > 0
    if not moves.any():
        return np.nan
    sizes, squares = sizes[moves], update_norms[moves].astype(float) ** 2
    under_dim, under_global = sizes / sizes.sum(), squares / squares.sum()
    return float(np.exp(under_dim @ np.log(under_dim / under_global) / 2))


def _spread(clients: ClientNorms) -> Columns:
    factors = np.where(clients.update > 0, clients.clipped / clients.update, 1)
    return {
        "gradient_norm": clients.gradient.mean(axis=0),
        "gradient_norm_std": clients.gradient.std(axis=0),
        "largest_gradient_norm": clients.largest_gradient.max(axis=0),
        "update_norm": clients.update.mean(axis=0),
        "update_norm_std": clients.update.std(axis=0),
        "clipped_share": np.mean(factors < 1 - _ROUNDING, axis=0),
        "clipping_factor": factors.mean(axis=0),
    }


def _psi(first: ClientNorms, second: ClientNorms | None) -> Columns:
    """One-way analysis of variance of ‖G‖, with two draws for each client."""
    intra = inter = np.full(first.update.shape[1], np.nan)
    if second is not None:
        shared, i, j = np.intersect1d(first.ids, second.ids, return_indices=True)
        draws = np.stack([first.gradient_sum[i], second.gradient_sum[j]])
        if len(shared):
            intra = draws.var(axis=0, ddof=1).mean(axis=0)
        if len(shared) > 1:
            # The mean of two draws still holds half of the variance within a client.
            inter = np.maximum(draws.mean(axis=0).var(axis=0, ddof=1) - intra / 2, 0)
    return {"psi_intra": intra, "psi_inter": inter}


def _terms(found: Columns, steps_over_rounds: float) -> Columns:
    bias = steps_over_rounds * (found["largest_gradient_norm"] / found["bound"]) ** 2
    trust = found["trust_ratio"] ** 2
    return {
        "dp_noise_term": trust * found["noise_norm"] ** 2,
        "clipping_bias_term": bias,
        "variance_term": bias * trust * (found["psi_intra"] + found["psi_inter"]),
    }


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
    """The same round, in which each client also reports the norms in its layers."""

    @classmethod
    def of(cls, algorithm: Algorithm) -> Self:
        own = algorithm.training.optimizer
        watched = described(optax.chain(_watch_gradients(), own), (_watch_gradients, own))
        training = dataclasses.replace(algorithm.training, optimizer=watched)
        return cls(**vars(dataclasses.replace(algorithm, training=training)))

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
