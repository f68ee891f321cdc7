"""Federated averaging with user-level differential privacy."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.checks import require_count, require_positive
from fl_jax.federated.aggregation import Aggregation, Tally, sum_rows
from fl_jax.federated.client import LocalTraining, LossFn, refuse_running_statistics
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import RoundMetrics
from fl_jax.federated.placement import client_mesh, jit_on, keep_replicated, replicate
from fl_jax.federated.streaming import WaveSummer
from fl_jax.privacy.clipping import Clipping
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.parts import with_frozen


class ServerState(NamedTuple):
    """The model, the server optimizer's state, and the number of rounds taken."""

    params: PyTree
    optimizer_state: optax.OptState
    round: Any


class FederatedAveraging:
    """The algorithm that `federated_averaging` builds."""

    def __init__(
        self,
        aggregation: Aggregation,
        server_optimizer: optax.GradientTransformation,
        noise: GaussianNoise | None,
        cohort_size: float,
    ) -> None:
        self.mesh = aggregation.mesh
        self.aggregation, self._server_optimizer = aggregation, server_optimizer
        self.noise, self.cohort_size = noise, cohort_size
        self._sum_waves = WaveSummer(aggregation)
        self._jitted_round = jit_on(self.mesh, self._round)
        self.training_key = jit_on(self.mesh, _training_key)
        self._jitted_server_step = jit_on(self.mesh, self._server_step)

    def init(self, params: PyTree) -> ServerState:
        """The state before the first round. No round changes or invalidates its arguments."""
        _check_params(params)
        params = replicate(params, self.mesh)
        return jit_on(self.mesh, self._init)(params)

    def round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        """One round, as one jitted call. The same key gives fresh randomness in every round."""
        if cohort.continues:
            raise ValueError("a cohort with continues=True belongs in stream_round")
        return self._jitted_round(state, cohort, key)

    def stream_round(
        self, state: ServerState, waves: Iterable[Cohort], key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        """`round` for a cohort that comes in any number of waves, which may differ in shape.

        Only a few waves are in memory at a time. A client may take part once in a round: in one
        wave, or in successive waves that are linked by `Cohort.continues`. Under
        `jax.distributed`, each process passes only its own clients, with their `client_ids`.
        """
        training_key = self.training_key(state, key)
        sums, tally, _ = self._sum_waves(state.params, waves, training_key)
        return self._jitted_server_step(state, sums, tally, key)

    def _round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        # Each client trains from the server's weights; its update is clipped and summed.
        sums = self.aggregation.zeros(state.params)
        added = self.aggregation.add(sums, state.params, cohort, _training_key(state, key))
        return self._server_step(state, added.sums, added.tally, key)

    def _server_step(
        self, state: ServerState, sums: PyTree, tally: Tally | None, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        total, tally = sum_rows((sums, tally))
        trained = self.aggregation.training.trained(state.params)
        updates, optimizer_state = self._server_optimizer.update(
            self.noisy_mean(state, total, key), state.optimizer_state, trained
        )
        params = with_frozen(optax.apply_updates(trained, updates), state.params)
        return self._settled(params, optimizer_state, state.round + 1), RoundMetrics.of(tally)

    def noisy_mean(self, state: ServerState, total: PyTree, key: PRNGKeyArray) -> PyTree:
        """What the server optimizer gets, from the sum of the clipped updates."""
        clipping = self.aggregation.clipping
        if self.noise and clipping is not None:
            noise_key = round_key(key, Purpose.NOISE, state.round)
            total = self.noise.add_to(total, clipping.sensitivity, noise_key)
        # The divisor is public: the number of clients who turned up is not.
        mean = jax.tree.map(lambda x: x / self.cohort_size, total)
        return optax.tree.cast_like(mean, self.aggregation.training.trained(state.params))

    def _init(self, params: PyTree) -> ServerState:
        optimizer_state = self._server_optimizer.init(self.aggregation.training.trained(params))
        return self._settled(params, optimizer_state, jnp.int32(0))

    def _settled(self, *fields: PyTree) -> ServerState:
        """A state whose types and placement are the same in every round, so none recompiles."""
        typed = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), fields)
        return ServerState(*keep_replicated(typed, self.mesh))


def federated_averaging(
    loss_fn: LossFn,
    *,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation,
    cohort_size: float,
    clipping: Clipping | None = None,
    noise: GaussianNoise | None = None,
    has_aux: bool = False,
    proximal: float = 0.0,
    mesh: Mesh | None = None,
    clients_per_chunk: int | None = None,
    freeze: Sequence[str] = (),
) -> FederatedAveraging:
    """Builds the round: the server optimizer steps on (Σ_k w_k·clip(Δ_k) + noise) / S.

    Δ_k is client k's weights at the start of local training minus those at its end. Adding or
    removing one client moves the sum by at most `clipping.sensitivity`, whatever its data.

    Args:
      loss_fn: (params, batch, key) -> scalar. A layer is a leaf of `params`.
      client_optimizer: Started afresh for each client. Local gradient clipping is part of it.
      server_optimizer: Gets the mean update as its gradient, so `optax.sgd(1.0)` is FedAvg.
      cohort_size: The divisor S, whoever turned up.
      clipping: `GlobalClip`, `PerLayerClip`, or a rule of your own that follows `Clipping`.
      noise: Needs `clipping`.
      has_aux: `loss_fn` returns (loss, metrics), and the round sums those metrics.
      proximal: FedProx's μ: (μ/2)·‖θ − θ_server‖² joins the local loss.
      mesh: The devices to shard clients over. The default is all of them.
      clients_per_chunk: How many clients one device trains at once. It changes speed and memory,
        not the result. The default suits the hardware.
      freeze: Shell patterns of leaves' dotted names, such as "encoder.*". Those leaves get no
        gradient, clipping budget, noise or optimizer state: rules and optimizers see None there.
    """
    require_positive("cohort_size", cohort_size)
    require_positive("proximal", proximal, or_zero=True)
    if clients_per_chunk is not None:
        require_count("clients_per_chunk", clients_per_chunk)
    if clipping is not None:
        if not isinstance(clipping, Clipping):
            raise TypeError(
                "clipping must be callable and have a `sensitivity`, as GlobalClip does"
            )
        require_positive("the clipping rule's sensitivity", clipping.sensitivity)
    if noise is not None:
        if not isinstance(noise, GaussianNoise):
            raise TypeError(f"noise must be GaussianNoise(multiplier) or None; got {noise!r}")
        if clipping is None:
            raise ValueError("noise needs clipping, whose bound sets its scale: pass `clipping`")
    patterns = (freeze,) if isinstance(freeze, str) else tuple(freeze)
    training = LocalTraining(loss_fn, client_optimizer, has_aux, proximal, patterns)
    aggregation = Aggregation(training, clipping, client_mesh(mesh), clients_per_chunk)
    return FederatedAveraging(aggregation, server_optimizer, noise, cohort_size)


def _training_key(state: ServerState, key: PRNGKeyArray) -> PRNGKeyArray:
    return round_key(key, Purpose.LOCAL_TRAINING, state.round)


def _check_params(params: PyTree) -> None:
    refuse_running_statistics(params, "params")
    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays")
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {jnp.result_type(leaf)}. Every leaf must "
                "be a trainable float: other state would bypass clipping."
            )
