"""What happens in each layer during a round. docs/method.md defines every figure."""

from collections.abc import Iterable

import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.checks import require_count
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.measuring import Measured, MeasuringRound
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.layers import layer_names, layer_sizes

Columns = dict[str, np.ndarray]

# A layer that lost less than this share of its norm was only rounded.
_ROUNDING = 1e-5


class Diagnostics:
    """Per-layer figures of an algorithm's rounds. They carry no noise, so ε does not cover them.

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
        self._round = MeasuringRound(algorithm, direction or optax.identity())
        self._algorithm, self._rounds = algorithm, rounds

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
        first = second = self._round(state, _waves(cohort), key)
        if not len(first.clients.ids):
            return {}
        if redrawn is not None:
            second = self._round(state, _waves(redrawn), round_key(key, Purpose.SECOND_DRAW, 0))
        trained = self._algorithm.trained(state).params
        with np.errstate(divide="ignore", invalid="ignore"):
            found = _spread(first) | self._scales(first, trained, state) | _psi(first, second)
            found |= self._terms(found, first.clients.steps.mean())
        return {
            name: {figure: values[layer].item() for figure, values in found.items()}
            for layer, name in enumerate(layer_names(trained))
        }

    def _scales(self, measured: Measured, trained: PyTree, state: ServerState) -> Columns:
        private_sum = self._algorithm.private_sum
        server, sizes = measured.server, layer_sizes(trained)
        bound = float(self._algorithm.bound(state) or np.nan)
        if (bounds := private_sum.layer_bounds(trained)) is None:
            # The share of C that the layer takes of its own accord.
            bounds = np.sqrt(np.mean(measured.clients.clipped**2, axis=0))
        bounds = bound * bounds / np.linalg.norm(bounds)
        noise = (
            private_sum.update_multiplier * private_sum.inflation(trained) * bound * np.sqrt(sizes)
        )
        return {
            "size": sizes,
            "bound": bounds,
            "weight_norm": server.weights,
            "signal_norm": server.signal / self._algorithm.cohort_size,
            "noise_norm": noise / self._algorithm.cohort_size,
            "signal_to_noise": np.where(noise > 0, server.signal / noise, np.nan),
            "trust_ratio": np.where(server.direction > 0, server.weights, np.nan).astype(float)
            / server.direction,
        }

    def _terms(self, found: Columns, steps: float) -> Columns:
        bias = steps / self._rounds * (found["largest_gradient_norm"] / found["bound"]) ** 2
        trust = found["trust_ratio"] ** 2
        return {
            "dp_noise_term": trust * found["noise_norm"] ** 2,
            "clipping_bias_term": bias,
            "variance_term": bias * trust * (found["psi_intra"] + found["psi_inter"]),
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


def _spread(measured: Measured) -> Columns:
    clients = measured.clients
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


def _psi(first: Measured, second: Measured) -> Columns:
    """One-way analysis of variance of ‖G‖, with two draws for each client."""
    shared, i, j = np.intersect1d(first.clients.ids, second.clients.ids, return_indices=True)
    intra = inter = np.full(len(first.server.weights), np.nan)
    if second is not first and len(shared):
        draws = np.stack([first.clients.gradient_sum[i], second.clients.gradient_sum[j]])
        intra = draws.var(axis=0, ddof=1).mean(axis=0)
        if len(shared) > 1:
            # The mean of two draws still holds half of the variance within a client.
            inter = np.maximum(draws.mean(axis=0).var(axis=0, ddof=1) - intra / 2, 0)
    return {"psi_intra": intra, "psi_inter": inter}


def _waves(cohort: Cohort | Iterable[Cohort | AnyWave]) -> Iterable[Cohort | AnyWave]:
    return [cohort] if isinstance(cohort, Cohort) else cohort
