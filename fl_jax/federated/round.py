"""Federated averaging with user-level differential privacy."""

from collections.abc import Iterable

import chex
import jax
import jax.numpy as jnp
import optax
from jax.random import wrap_key_data
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from fl_jax.federated import guards
from fl_jax.federated.aggregation import Aggregation
from fl_jax.federated.client import Broadcast, refuse_running_statistics
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import RoundMetrics, Tally, votes
from fl_jax.federated.noise_keys import KeyWords, NoiseKeys, digest_of
from fl_jax.federated.ragged import Wave
from fl_jax.federated.rates import rate_keywords
from fl_jax.federated.server import Memory, ServerOptimizer, ServerState
from fl_jax.federated.streaming import WaveSummer
from fl_jax.privacy.aggregator import require_pure
from fl_jax.privacy.gaussian import GENERATOR
from fl_jax.privacy.noise import Noise
from fl_jax.privacy.plan import PrivacyPlan, next_training
from fl_jax.privacy.private_sum import SumState
from fl_jax.privacy.secrecy import new_secret, require_shared
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.norms import widen
from fl_jax.trees.parts import with_frozen
from fl_jax.trees.rows import sum_rows


class FederatedAveraging:
    """The algorithm that `federated_averaging` builds."""

    def __init__(
        self,
        aggregation: Aggregation,
        server_optimizer: optax.GradientTransformation,
        plan: PrivacyPlan | None = None,
        secret: bytes | None = None,
    ) -> None:
        self.aggregation, self._plan = aggregation, plan
        self._placement, self._private_sum = aggregation.placement, aggregation.private_sum
        self._is_noisy = self._private_sum.noise_multiplier > 0
        self._noise_keys = self._shared_noise_keys(secret) if self._is_noisy else None
        self._training_number = next_training(plan) if plan else 0
        self._server = ServerOptimizer(server_optimizer, is_private=self._is_noisy)
        self._sum_waves = WaveSummer(aggregation)
        self._jitted_round = self._placement.jit(self._round)
        self._jitted_server_step = self._placement.jit(self._server_step)
        self._server_step_in_place = self._placement.jit(self._server_step, donate_argnums=0)
        self._server_keywords = rate_keywords(server_optimizer)
        self.training_key = self._placement.jit(_training_key)

    @property
    def mesh(self) -> Mesh:
        return self._placement.mesh

    @property
    def cohort_size(self) -> float:
        return self._private_sum.cohort_size

    @property
    def noise(self) -> Noise | None:
        return self._private_sum.noise

    @property
    def plan(self) -> PrivacyPlan | None:
        """The plan that it was built from, if any."""
        return self._plan

    def bound(self, state: ServerState) -> float | Array | None:
        """The clipping bound of the round that follows `state`. Only `AdaptiveClip` changes it."""
        adapted = Memory.of(state).private_sum.bound
        return self._private_sum.bound if adapted is None else adapted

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
        if not jax.tree.leaves(state.params):
            raise ValueError("params holds no arrays")
        _check_trained(self.aggregation.training.trained(state.params))
        params = self._placement.replicate(state.params)
        weights = self.aggregation.training.trained(params)
        shapes = jax.eval_shape(widen, weights)
        if self.aggregation.aggregator is not None:
            require_pure(self.aggregation.aggregator, shapes)
        if self._is_noisy:
            self._private_sum.require_pure_rule(shapes)
            if state.first_weights is None:
                digest = digest_of(params, self._training_number)
                state = state._replace(first_weights=digest, last_cohort=state.round - 1)
        before = state._replace(params=weights, optimizer_state=None)
        after = self._placement.jit(self._init)(before, Memory.of(state).private_sum)
        return _with_frozen_weights(after, params)

    def round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        """One round, as one jitted call. The same key gives fresh randomness in every round."""
        if cohort.continues:
            raise ValueError("a cohort with continues=True belongs in stream_round")
        draws = guards.Draws(self._plan, self.cohort_size, self._is_noisy)
        cohort = draws.admit(cohort)
        state = draws.recorded_in(state)
        after, metrics = self._jitted_round(state, cohort, key, self.noise_key(state, key))
        return _with_frozen_weights(after, state.params), metrics

    def stream_round(
        self, state: ServerState, waves: Iterable[Wave], key: PRNGKeyArray, *, donate: bool = False
    ) -> tuple[ServerState, RoundMetrics]:
        """`round` for a cohort that comes in any number of waves, which may differ in shape.

        Only a few waves are in memory at a time. A client may take part once in a round: in one
        wave, or in successive waves that are linked by `Cohort.continues`. Under
        `jax.distributed`, each process passes only its own clients, with their `client_ids`.

        With `donate`, the new state takes the memory of `state`, which must not be used again.
        """
        draws = guards.Draws(self._plan, self.cohort_size, self._is_noisy)
        admitted = (draws.admit(w) if isinstance(w, Cohort) else w for w in waves)
        summed = self._sum_waves(self.broadcast(state, key), admitted)
        trained = self._trained(draws.recorded_in(state))
        step = self._server_step_in_place if donate else self._jitted_server_step
        keys = (key, self.noise_key(trained, key))
        after, metrics = step(trained, summed.sums, summed.tally, *keys, self._server_keywords)
        return _with_frozen_weights(after, state.params), metrics

    def broadcast(self, state: ServerState, key: PRNGKeyArray) -> Broadcast:
        """What the clients of the next round get."""
        keywords = rate_keywords(self.aggregation.training.optimizer)
        key, memory = self.training_key(state, key), Memory.of(state)
        return Broadcast(state.params, memory.private_sum.bound, memory.aggregator, key, keywords)

    def placed(self, state: ServerState) -> ServerState:
        """A state from the host, laid out on the devices as a round leaves it."""
        state = self._placement.replicate(state)
        trained = self.aggregation.training.trained(state.params)
        laid_out = self._placement.jit(self._state)(state._replace(params=trained))
        return _with_frozen_weights(laid_out, state.params)

    def noise_key(self, state: ServerState, key: PRNGKeyArray) -> KeyWords | None:
        """For the round that follows `state`. Whoever has it can subtract that round's noise."""
        return None if self._noise_keys is None else self._noise_keys.of_round(state, key)

    def noisy_mean(
        self, state: ServerState, total: PyTree, key: PRNGKeyArray, noise_key: KeyWords | None
    ) -> PyTree:
        """What the server optimizer gets, from the sum of the clipped updates."""
        trained = self._trained(state)
        mean, _ = self._release(trained, total, RoundMetrics.of(None), key, noise_key)
        return mean

    def _round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray, noise_key: KeyWords | None
    ) -> tuple[ServerState, RoundMetrics]:
        # Each client trains from the server's weights; its update is clipped and summed.
        sums = self.aggregation.zeros(state.params)
        added = self.aggregation.add(sums, self.broadcast(state, key), cohort)
        return self._server_step(
            self._trained(state), added.update, added.tally, key, noise_key, self._server_keywords
        )

    def _server_step(
        self,
        state: ServerState,
        sums: PyTree,
        tally: Tally | None,
        key: PRNGKeyArray,
        noise_key: KeyWords | None,
        keywords: dict[str, ArrayLike],
    ) -> tuple[ServerState, RoundMetrics]:
        """`state` lacks the frozen weights. Each device steps its own slice of the others."""
        # The devices' sums become one, which gets its noise once.
        divided = self._placement.keep_divided
        metrics = RoundMetrics.of(sum_rows(tally))
        mean, memory = self._release(state, divided(sum_rows(sums)), metrics, key, noise_key)

        # The optimizer takes that mean for a gradient.
        weights, memory, mean = divided((state.params, memory, mean))
        weights, memory = self._server.step(weights, memory, mean, metrics, **keywords)
        weights, memory = divided((weights, memory))
        after = state._replace(params=weights, optimizer_state=memory, round=state.round + 1)
        return self._state(after), metrics

    def _release(
        self,
        state: ServerState,
        total: PyTree,
        metrics: RoundMetrics,
        key: PRNGKeyArray,
        noise_key: KeyWords | None,
    ) -> tuple[PyTree, Memory]:
        """The noisy mean update, and the server's memory before its optimizer's step."""
        weights, memory = widen(state.params), Memory.of(state)
        secret_key = key if noise_key is None else wrap_key_data(noise_key, impl=GENERATOR)
        mean, after = self._private_sum.release(
            total, votes(metrics), memory.private_sum, secret_key
        )
        chex.assert_trees_all_equal_shapes(mean, weights)
        mean, memory = optax.tree.cast_like(mean, weights), memory._replace(private_sum=after)
        if (aggregator := self.aggregation.aggregator) is None:
            return mean, memory
        own_key = round_key(key, Purpose.DECODING, state.round)
        mean, own = aggregator.decode(mean, memory.aggregator, own_key)
        own = optax.tree.cast_like(own, memory.aggregator)
        return optax.tree.cast_like(mean, weights), memory._replace(aggregator=own)

    def _init(self, state: ServerState, earlier: SumState) -> ServerState:
        weights = state.params
        fresh, aggregator = self._private_sum.init(widen(weights)), self.aggregation.aggregator
        memory = self._server.init(weights)._replace(
            private_sum=fresh.after(earlier),
            aggregator=None if aggregator is None else aggregator.init(widen(weights)),
        )
        return self._state(state._replace(optimizer_state=memory))

    def _state(self, state: ServerState) -> ServerState:
        """A state whose types and placement are the same in every round, so none recompiles."""
        state = state._replace(optimizer_state=Memory.of(state).packed())
        strongly_typed = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
        whole = self._placement.keep_replicated(strongly_typed)
        if self._placement.is_multi_process:  # There any one process may read or save the state.
            return whole
        divided = self._placement.keep_divided(strongly_typed.optimizer_state)
        return whole._replace(optimizer_state=divided)

    def _trained(self, state: ServerState) -> ServerState:
        return state._replace(params=self.aggregation.training.trained(state.params))

    def _shared_noise_keys(self, secret: bytes | None) -> NoiseKeys:
        secret = secret or new_secret()
        if self._placement.is_multi_process:
            require_shared(secret, "plan")
        return NoiseKeys(self._private_sum, secret)


def _with_frozen_weights(state: ServerState, params: PyTree) -> ServerState:
    """They join outside the jitted call, which would return a copy of them."""
    return state._replace(params=with_frozen(state.params, params))


def _training_key(state: ServerState, key: PRNGKeyArray) -> PRNGKeyArray:
    return round_key(key, Purpose.LOCAL_TRAINING, state.round)


def _check_trained(weights: PyTree) -> None:
    refuse_running_statistics(weights, "params")
    for path, leaf in jax.tree.leaves_with_path(weights):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {jnp.result_type(leaf)}. Every leaf must "
                "be a trainable float, or be named in `freeze`: other state would bypass clipping."
            )
