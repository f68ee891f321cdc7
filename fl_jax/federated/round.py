"""`Algorithm` on the devices: jitted, with the checks that ε needs from its caller."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.execution.for_each_client import Executor, across_processes
from fl_jax.execution.placement import Placement
from fl_jax.execution.wave import AnyWave, DenseWave
from fl_jax.federated.algorithm import Algorithm
from fl_jax.federated.client import Broadcast
from fl_jax.federated.cohorts.cohort import Cohort, as_waves
from fl_jax.federated.guards import Draws
from fl_jax.federated.metrics import Contribution, RoundMetrics
from fl_jax.federated.model_state import require_trainable
from fl_jax.federated.noise_keys import NoiseKeys, digest_of
from fl_jax.federated.server import Rates, ServerState
from fl_jax.privacy.noise import Noise
from fl_jax.privacy.plan import PrivacyPlan, next_training
from fl_jax.privacy.private_sum import SumState
from fl_jax.trees.norms import widen
from fl_jax.trees.parts import with_frozen


class FederatedAveraging:
    """The algorithm that `federated_averaging` builds."""

    def __init__(
        self,
        algorithm: Algorithm,
        placement: Placement,
        clients_per_chunk: int | None,
        plan: PrivacyPlan | None = None,
        secret: bytes | None = None,
    ) -> None:
        self.algorithm, self.placement, self._plan = algorithm, placement, plan
        self.private_sum = algorithm.private_sum
        self.noise_keys = NoiseKeys.shared(algorithm.private_sum, secret, placement)
        self._training_number = next_training(plan) if plan else 0
        self.executor = Executor(algorithm, placement.local, clients_per_chunk)
        # `round` takes one cohort for all processes, where a stream holds each one's own clients.
        self._global_executor = Executor(algorithm, placement, clients_per_chunk)
        self._rates = Rates.of(algorithm.local.optimizer, algorithm.server.optimizer)
        self._jitted_init = placement.jit(self._init)
        self._jitted_layout = placement.jit(self._laid_out)
        self._jitted_round = placement.jit(self.unguarded_round)
        self._jitted_server_step = placement.jit(self._server_step)
        self._server_step_in_place = placement.jit(self._server_step, donate_argnums=0)
        self._jitted_broadcast = placement.jit(algorithm.broadcast)

    @property
    def mesh(self) -> Mesh:
        return self.placement.mesh

    @property
    def cohort_size(self) -> float:
        return self.private_sum.cohort_size

    @property
    def noise(self) -> Noise | None:
        return self.private_sum.noise

    @property
    def plan(self) -> PrivacyPlan | None:
        """The plan that it was built from, if any."""
        return self._plan

    def bound(self, state: ServerState) -> float | Array | None:
        """The clipping bound of the round that follows `state`. Only `AdaptiveClip` changes it."""
        return self.private_sum.bound_in(state.privacy.bound)

    def init(self, params: PyTree) -> ServerState:
        """The state before the first round. Neither this nor a round changes `params`.

        The round count starts at 0. To go on from privately trained weights, use `next_phase`.
        """
        return self.next_phase(ServerState(params, None, jnp.int32(0)))

    def next_phase(self, state: ServerState) -> ServerState:
        """The weights of `state`, which may be another algorithm's, with a fresh optimizer.

        The round count goes on. Draw each cohort with that count, and give `guarantee` the rounds
        of all phases. An adapted bound goes on as well. So do the buffers of correlated noise, if
        the noise is the same.
        """
        require_trainable(state.params, self.algorithm.local.freeze)
        params = self.placement.replicate(state.params)
        before = ServerState(self.algorithm.local.trained(params), None, state.round)
        shapes = jax.eval_shape(widen, before.params)
        if self.algorithm.codec:
            self.algorithm.codec.require_pure(shapes)
        if self.noise_keys.is_noisy:
            self.private_sum.require_pure_rule(shapes)
            if state.first_weights is None:
                digest = digest_of(params, self._training_number)
                state = state._replace(first_weights=digest, last_cohort=state.round - 1)
        before = before._replace(first_weights=state.first_weights, last_cohort=state.last_cohort)
        return _with_frozen_weights(self._jitted_init(before, state.privacy), params)

    def round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        """One round, as one jitted call. The same key gives fresh randomness in every round."""
        if cohort.continues:
            raise ValueError("a cohort with continues=True belongs in stream_round")
        draws = self._new_draws()
        (wave,) = as_waves([draws.admit(cohort)], self.algorithm.weighting)
        state = draws.recorded_in(state)
        after, metrics = self._jitted_round(state, wave, key, self.noise_keys.of_round(state, key))
        return _with_frozen_weights(after, state.params), metrics

    def stream_round(
        self,
        state: ServerState,
        waves: Iterable[Cohort | AnyWave],
        key: PRNGKeyArray,
        *,
        donate: bool = False,
    ) -> tuple[ServerState, RoundMetrics]:
        """`round` for a cohort that comes in any number of waves, which may differ in shape.

        Only a few waves are in memory at a time. A client may take part once in a round: in one
        wave, or in successive waves that are linked by `Cohort.continues`. Under
        `jax.distributed`, each process passes only its own clients, with their `client_ids`.

        With `donate`, the new state takes the memory of `state`, which must not be used again.
        """
        draws = self._new_draws()
        admitted = as_waves(map(draws.admit, waves), self.algorithm.weighting)
        sent = self.broadcast(state, key)
        totals, _ = across_processes(self.executor, self.placement, sent, admitted)
        trained = self.trained(draws.recorded_in(state))
        step = self._server_step_in_place if donate else self._jitted_server_step
        noise_key = self.noise_keys.of_round(trained, key)
        after, metrics = step(trained, totals, key, noise_key, self._rates)
        return _with_frozen_weights(after, state.params), metrics

    def broadcast(self, state: ServerState, key: PRNGKeyArray) -> Broadcast:
        """What the next round's clients get. The weights pass no jit, which would copy them."""
        self.private_sum.require_whole(state.privacy)
        unsent = {"params": None, "optimizer_state": None, "remainder": None}
        small = state._replace(**unsent, privacy=SumState(state.privacy.bound))
        return self._jitted_broadcast(small, key, self._rates)._replace(params=state.params)

    def trained(self, state: ServerState) -> ServerState:
        """Without the frozen weights."""
        return state._replace(params=self.algorithm.local.trained(state.params))

    def placed(self, state: ServerState) -> ServerState:
        """A state from the host, laid out on the devices as a round leaves it."""
        state = self.placement.replicate(state)
        laid_out = self._jitted_layout(self.trained(state))
        return _with_frozen_weights(laid_out, state.params)

    def _init(self, state: ServerState, earlier: SumState) -> ServerState:
        return self._laid_out(self.algorithm.init(state, earlier))

    def unguarded_round(
        self, state: ServerState, wave: DenseWave, key: PRNGKeyArray, noise_key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        """What `round` compiles, without its checks or its secret. No ε holds for it alone."""
        self.private_sum.require_whole(state.privacy)
        sent = self.algorithm.broadcast(state, key, self._rates)
        totals, _ = self._global_executor(sent, [wave])
        return self._server_step(self.trained(state), totals, key, noise_key, self._rates)

    def _server_step(
        self,
        state: ServerState,
        totals: Contribution | None,
        key: PRNGKeyArray,
        noise_key: PRNGKeyArray,
        rates: Rates,
    ) -> tuple[ServerState, RoundMetrics]:
        """Adding the devices' sums is the round's one all-reduce. Each then steps its own slice."""
        divided = self.placement.keep_divided
        total = divided(Contribution.of_all(totals, state.params))
        mean, state = divided(self.algorithm.noisy_mean(state, total, key, noise_key))
        metrics = RoundMetrics.of(total.tally)
        state = divided(self.algorithm.update_server(state, mean, metrics, rates))
        return self._laid_out(state), self.placement.keep_replicated(metrics)

    def _laid_out(self, state: ServerState) -> ServerState:
        """With the same types and placement in every round, so that none recompiles."""
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
        if self.placement.is_multi_process:  # There any one process may read or save the state.
            return self.placement.keep_replicated(state)
        sent = {"params": state.params, "aggregator": state.aggregator}
        return self.placement.keep_divided(state)._replace(**self.placement.keep_replicated(sent))

    def _new_draws(self) -> Draws:
        return Draws(self._plan, self.cohort_size, self.noise_keys.is_noisy)


def _with_frozen_weights(state: ServerState, params: PyTree) -> ServerState:
    """Put the frozen weights back here: a jitted call would copy them."""
    return state._replace(params=with_frozen(state.params, params))
