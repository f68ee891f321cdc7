"""Federated averaging with user-level differential privacy."""

from collections.abc import Iterable

import chex
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from fl_jax.federated import guards
from fl_jax.federated.aggregation import Aggregation
from fl_jax.federated.client import Broadcast, refuse_running_statistics
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import RoundMetrics, Tally, votes
from fl_jax.federated.ragged import Wave
from fl_jax.federated.rates import rate_keywords
from fl_jax.federated.server import Memory, ServerOptimizer, ServerState
from fl_jax.federated.streaming import WaveSummer
from fl_jax.privacy.aggregator import require_pure
from fl_jax.privacy.noise import Noise
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.private_sum import SumState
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
    ) -> None:
        self.aggregation, self._plan = aggregation, plan
        self._placement, self._private_sum = aggregation.placement, aggregation.private_sum
        self._is_noisy = self._private_sum.noise_multiplier > 0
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

        The round count starts at 0, and with it a key's noise. To go on from weights that the key
        has trained, use `next_phase`.
        """
        state = self._begin(params, jnp.int32(0), SumState())
        guards.note_fresh(state)
        return state

    def next_phase(self, state: ServerState) -> ServerState:
        """The weights of `state`, which may be another algorithm's, with a fresh optimizer.

        The round count goes on, so the same key keeps giving fresh noise. Draw each cohort with
        that count too, and give `guarantee` the rounds of all phases. An adapted bound goes on
        as well. So do the buffers of correlated noise, if the noise is the same.
        """
        return self._begin(state.params, state.round, Memory.of(state).private_sum)

    def round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        """One round, as one jitted call. The same key gives fresh randomness in every round."""
        if cohort.continues:
            raise ValueError("a cohort with continues=True belongs in stream_round")
        self._check_key(state, key)
        after, metrics = self._jitted_round(state, self._checked(cohort, state), key)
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
        self._check_key(state, key)
        checked = (self._checked(w, state) if isinstance(w, Cohort) else w for w in waves)
        summed = self._sum_waves(self.broadcast(state, key), checked)
        step = self._server_step_in_place if donate else self._jitted_server_step
        trained = self._trained(state)
        after, metrics = step(trained, summed.sums, summed.tally, key, self._server_keywords)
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
        laid_out = self._placement.jit(self._state)(trained, Memory.of(state), state.round)
        return _with_frozen_weights(laid_out, state.params)

    def noisy_mean(self, state: ServerState, total: PyTree, key: PRNGKeyArray) -> PyTree:
        """What the server optimizer gets, from the sum of the clipped updates."""
        trained = self._trained(state)
        mean, _ = self._release(trained, total, RoundMetrics.of(None), key)
        return mean

    def _round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        # Each client trains from the server's weights; its update is clipped and summed.
        sums = self.aggregation.zeros(state.params)
        added = self.aggregation.add(sums, self.broadcast(state, key), cohort)
        trained = self._trained(state)
        return self._server_step(trained, added.update, added.tally, key, self._server_keywords)

    def _server_step(
        self,
        state: ServerState,
        sums: PyTree,
        tally: Tally | None,
        key: PRNGKeyArray,
        keywords: dict[str, ArrayLike],
    ) -> tuple[ServerState, RoundMetrics]:
        """`state` lacks the frozen weights. Each device steps its own slice of the others."""
        # The devices' sums become one, which gets its noise once.
        divided = self._placement.keep_divided
        metrics = RoundMetrics.of(sum_rows(tally))
        mean, memory = self._release(state, divided(sum_rows(sums)), metrics, key)

        # The optimizer takes that mean for a gradient.
        weights, memory, mean = divided((state.params, memory, mean))
        weights, memory = self._server.step(weights, memory, mean, metrics, **keywords)
        weights, memory = divided((weights, memory))
        return self._state(weights, memory, state.round + 1), metrics

    def _release(
        self, state: ServerState, total: PyTree, metrics: RoundMetrics, key: PRNGKeyArray
    ) -> tuple[PyTree, Memory]:
        """The noisy mean update, and the server's memory before its optimizer's step."""
        weights, memory = widen(state.params), Memory.of(state)
        noise_key = round_key(key, Purpose.NOISE, state.round)
        mean, after = self._private_sum.release(
            total, votes(metrics), memory.private_sum, noise_key
        )
        chex.assert_trees_all_equal_shapes(mean, weights)
        mean, memory = optax.tree.cast_like(mean, weights), memory._replace(private_sum=after)
        if (aggregator := self.aggregation.aggregator) is None:
            return mean, memory
        own_key = round_key(key, Purpose.DECODING, state.round)
        mean, own = aggregator.decode(mean, memory.aggregator, own_key)
        own = optax.tree.cast_like(own, memory.aggregator)
        return optax.tree.cast_like(mean, weights), memory._replace(aggregator=own)

    def _begin(self, params: PyTree, rounds_taken: Array, earlier: SumState) -> ServerState:
        if not jax.tree.leaves(params):
            raise ValueError("params holds no arrays")
        _check_trained(self.aggregation.training.trained(params))
        params = self._placement.replicate(params)
        weights = self.aggregation.training.trained(params)
        if self.aggregation.aggregator is not None:
            require_pure(self.aggregation.aggregator, jax.eval_shape(widen, weights))
        state = self._placement.jit(self._init)(weights, rounds_taken, earlier)
        return _with_frozen_weights(state, params)

    def _init(self, weights: PyTree, rounds_taken: Array, earlier: SumState) -> ServerState:
        fresh, aggregator = self._private_sum.init(widen(weights)), self.aggregation.aggregator
        memory = self._server.init(weights)._replace(
            private_sum=fresh.after(earlier),
            aggregator=None if aggregator is None else aggregator.init(widen(weights)),
        )
        return self._state(weights, memory, rounds_taken)

    def _state(self, params: PyTree, memory: Memory, rounds_taken: Array) -> ServerState:
        """A state whose types and placement are the same in every round, so none recompiles."""
        state = ServerState(params, memory.packed(), rounds_taken)
        strongly_typed = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
        whole = self._placement.keep_replicated(strongly_typed)
        if self._placement.is_multi_process:  # There any one process may read or save the state.
            return whole
        divided = self._placement.keep_divided(strongly_typed.optimizer_state)
        return whole._replace(optimizer_state=divided)

    def _trained(self, state: ServerState) -> ServerState:
        return state._replace(params=self.aggregation.training.trained(state.params))

    def _checked(self, cohort: Cohort, state: ServerState) -> Cohort:
        guards.check_sampler(cohort, self._plan, self.cohort_size, self._is_noisy)
        if self._is_noisy:
            guards.warn_of_wrong_turn(cohort, state)
        return cohort

    def _check_key(self, state: ServerState, key: PRNGKeyArray) -> None:
        if self._is_noisy:
            guards.warn_of_replay(state, key)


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
