"""`Algorithm` on the devices: jitted, with the checks that ε needs from its caller."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.checks import require_count
from fl_jax.execution.for_each_client import Executor, across_processes
from fl_jax.execution.placement import Placement
from fl_jax.execution.sharding import warn_of_lost_sharding
from fl_jax.execution.wave import AnyWave, DenseWave, RaggedWave
from fl_jax.federated.algorithm import Algorithm
from fl_jax.federated.client import Broadcast
from fl_jax.federated.cohorts.cohort import Cohort, as_waves
from fl_jax.federated.guards import Census, Draws, Marks, new_number, require_accountable_memory
from fl_jax.federated.held_out import Evaluation, MetricsFn, Scoring, evaluated
from fl_jax.federated.memories import Memories
from fl_jax.federated.metrics import Contribution, RoundMetrics
from fl_jax.federated.model_state import require_trainable
from fl_jax.federated.noise_keys import NoiseKeys, has_tracers, on_host
from fl_jax.federated.placed_server import COHORT_NUMBER, PlacedServer
from fl_jax.federated.server import Rates, RoundInputs, ServerState
from fl_jax.privacy.noise import Noise
from fl_jax.privacy.plan import PrivacyPlan, secret_of, served_by
from fl_jax.privacy.private_sum import SumState
from fl_jax.privacy.secrecy import check_value
from fl_jax.trees.jaxprs import is_tracing
from fl_jax.trees.norms import widen
from fl_jax.trees.parts import with_frozen, with_layers

_MOST_SCORERS = 8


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
        self.algorithm, self._clients_per_chunk, self._plan = algorithm, clients_per_chunk, plan
        self.private_sum = algorithm.private_sum
        self._planned = plan.sampler().design if plan else None
        own_secret, served = (secret_of(plan), served_by(plan)) if plan else (secret, None)
        self.noise_keys = NoiseKeys.shared(algorithm.private_sum, own_secret, served, placement)
        self._rates = Rates.of(algorithm.training.optimizer, algorithm.server.optimizer)
        self.memories = Memories(algorithm, placement.is_multi_process)
        self._make_programs(placement)

    def _make_programs(self, placement: Placement) -> None:
        self.placement, algorithm, width = placement, self.algorithm, self._clients_per_chunk
        self.executor = Executor(algorithm, placement.local, width)
        # `round` takes one cohort for all processes, where a stream holds each one's own clients.
        self._global_executor = Executor(algorithm, placement, width)
        self._server = server = PlacedServer(algorithm, placement)
        self._jitted_init = placement.jit(server.init)
        self._jitted_layout = placement.jit(server.laid_out)
        self._jitted_round = placement.jit(self.unguarded_round)
        self._jitted_sums = placement.jit(self._sums)
        self._jitted_check = placement.jit(server.checked_on_each_device)
        self._jitted_server_step = placement.jit(server.step)
        self._server_step_in_place = placement.jit(server.step, donate_argnums=0)
        self._jitted_broadcast = placement.jit(server.broadcast)
        self._scorer = functools.lru_cache(_MOST_SCORERS)(
            lambda score: Executor(Scoring(score, algorithm.training), placement.local, width)
        )

    def _follow_sharding(self, params: PyTree) -> None:
        """It is remembered, since inside a user's `jit` the weights no longer show it."""
        if (placement := self.placement.following(params)) is not self.placement:
            self._make_programs(placement)

    def _follow_changed_sharding(self, params: PyTree) -> None:
        if self.placement.is_sharded and not self.placement.has_placed(params):
            self._follow_sharding(params)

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

    def bytes_per_client(self, state: ServerState) -> int:
        """What each client sends to the server in a round."""
        return self.algorithm.bytes_per_client(self.trained(state).params)

    def init(self, params: PyTree) -> ServerState:
        """The state before the first round. Neither this nor a round changes `params`.

        The round count starts at 0. To go on from privately trained weights, use `next_phase`.
        """
        return self.next_phase(ServerState(params, None, jnp.int32(0)))

    def next_phase(self, state: ServerState, *, same_clients: bool = False) -> ServerState:
        """The weights of `state`, which may be another algorithm's, with a fresh optimizer.

        The round count goes on, so draw each cohort with that count. An adapted bound goes on as
        well. So do the buffers of correlated noise, if the noise is the same, and the memories.

        Args:
          same_clients: Your word that each id means the person that it meant before. Under noise,
            the memories of another plan's clients go on only with it.
        """
        require_trainable(
            state.params, self.algorithm.training.freeze, self.algorithm.training.local
        )
        warn_of_lost_sharding(state.params, self.mesh)
        self._follow_sharding(state.params)
        params = self.placement.place(state.params)
        before = ServerState(self.algorithm.training.shared(params), None, state.round)
        shapes = jax.eval_shape(widen, before.params)
        self.private_sum.inflation(shapes)  # It refuses too few bits.
        if self.algorithm.codec:
            self.algorithm.codec.require_pure(shapes)
        if self.noise_keys.is_noisy:
            self.private_sum.require_pure_rule(shapes)
            if state.first_weights is None:
                state = self.noise_keys.begun(state, params)
        before = before._replace(first_weights=state.first_weights, last_cohort=state.last_cohort)
        fresh = _with_frozen_weights(self._jitted_init(before, state.privacy), params)
        fresh = self.memories.carried_on(fresh, state, self._owner, same_clients)
        if fresh.clients is not None and self._planned and self.noise_keys.is_noisy:
            require_accountable_memory(self._planned, self.noise)
        return self.placed(fresh) if fresh.clients else fresh

    def params_of(self, state: ServerState, client: int) -> PyTree:
        """The weights with that client's own local layers. If it never trained, the first ones."""
        known = state.clients.get(client) if state.clients else None
        if known is None or known.local is None:
            return state.params
        return optax.tree.cast_like(with_layers(state.params, known.local), state.params)

    def round(
        self, state: ServerState, cohort: Cohort, key: PRNGKeyArray
    ) -> tuple[ServerState, RoundMetrics]:
        """One round, as one jitted call. The same key gives fresh randomness in every round.

        A cohort of `ClientData(epochs=...)` is fed in waves of one shape, so its padding costs
        nothing. If clients have a memory, the host reads and writes it around their training. Such
        a round cannot go inside your own `jax.jit`.
        """
        if cohort.continues:
            raise ValueError("a cohort with continues=True belongs in stream_round")
        self._follow_changed_sharding(state.params)
        draws = self._new_draws(state)
        if self.placement.is_multi_process:
            # Reading ragged batches pads them, so that each process can cut out its share.
            cohort = dataclasses.replace(cohort, batches=cohort.batches)
        (wave,) = self.as_waves(draws.admitted([cohort]), state)
        if state.clients is not None or isinstance(wave, RaggedWave):
            if self.placement.is_multi_process:
                wave = jax.tree.map(lambda x: self.placement.own_share(np.asarray(x)), wave)
            return self._streamed(state, [wave], key, draws, donate=False)
        if self.noise_keys.needs_the_sum:
            totals = self._jitted_sums(state, wave, key)
            return self._released(state, totals, key, draws, self._jitted_server_step)
        state, _ = self._with_new_cohort(state, draws.marks, None)
        state, noise_key = self.noise_keys.serve(state, key, draws.marks)
        after, metrics = self.placement.in_turn(
            self._jitted_round(state, wave, key, noise_key, self._needed_of(draws.census, None))
        )
        self.noise_keys.note_result(after)
        return _with_frozen_weights(after, state.params), metrics

    def stream_round(
        self,
        state: ServerState,
        waves: Iterable[Cohort | AnyWave | Census],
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
        self._follow_changed_sharding(state.params)
        draws = self._new_draws(state)
        admitted = self.as_waves(draws.admitted(waves), state)
        return self._streamed(state, admitted, key, draws, donate)

    def evaluate(
        self,
        state: ServerState,
        clients: Sequence[PyTree],
        metrics_fn: MetricsFn,
        *,
        batch_size: int,
    ) -> Evaluation:
        """Scores every example of `clients` once. It compiles for each new `metrics_fn`.

        Args:
          state: Client k gets the local layers of the client who trained with id k. For people who
            never trained, give `state._replace(clients=None)`.
          clients: As for `ClientData`.
          metrics_fn: (params, batch) -> a dict of arrays, with one value for each example.
          batch_size: Of every batch. A short one is filled with repeats, which are not counted.
        """
        require_count("batch_size", batch_size)
        if is_tracing():
            raise ValueError("`evaluate` reads the clients on the host: call it outside `jax.jit`")
        store = state.clients if self.algorithm.training.local and state.clients else None
        if store is not None:
            self.memories.checked(state, (), owner=None)
        self._follow_changed_sharding(state.params)
        params = self.placement.local_copy(self.placement.place(state.params))
        if not isinstance(metrics_fn, Hashable):  # It may have changed, so it is traced again.
            metrics_fn = functools.partial(metrics_fn)
        return evaluated(self._scorer(metrics_fn), params, store, clients, batch_size)

    def as_waves(
        self, cohorts: Iterable[Cohort | AnyWave], state: ServerState
    ) -> Iterator[AnyWave]:
        return as_waves(
            self.memories.checked(state, cohorts, self._owner), self.algorithm.weighting
        )

    def broadcast(self, state: ServerState, key: PRNGKeyArray) -> Broadcast:
        """What the next round's clients get. The weights are not returned: jit would copy them."""
        self.private_sum.require_whole(state.privacy)
        unsent = {"optimizer_state": None, "remainder": None, "correction": None}
        small = self.trained(state)._replace(**unsent, privacy=SumState(state.privacy.bound))
        sent = self._jitted_broadcast(small, key, self._rates)
        return sent._replace(params=state.params, correction=state.correction)

    def trained(self, state: ServerState) -> ServerState:
        """What the server's step takes: no frozen or local weights, and no client's memory."""
        return state._replace(params=self.algorithm.training.shared(state.params), clients=None)

    def placed(self, state: ServerState) -> ServerState:
        """A state from the host, laid out on the devices as a round leaves it."""
        clients, state = state.clients, self.placement.place(state._replace(clients=None))
        laid_out = self._jitted_layout(self.trained(state))
        return _with_frozen_weights(laid_out, state.params)._replace(clients=clients)

    def _streamed(
        self,
        state: ServerState,
        waves: Iterable[AnyWave],
        key: PRNGKeyArray,
        draws: Draws,
        donate: bool,
    ) -> tuple[ServerState, RoundMetrics]:
        placement, clients = self.placement, state.clients
        sent = placement.local_copy(self.broadcast(state, key))
        if clients is None:
            totals = self.executor(sent, waves)
        else:
            totals, clients = self.memories.train(self.executor, sent, waves, clients)
            clients = self.memories.owned(clients, self._owner)
        totals = across_processes(totals, placement)
        step = self._server_step_in_place if donate else self._jitted_server_step
        after, metrics = self._released(state, totals, key, draws, step)
        if clients is not None and (fewest := self.private_sum.fewest):
            reporting = draws.census.reporting
            reporting = metrics.clients if reporting is None else reporting
            clients = clients if reporting >= fewest else state.clients  # Nothing was released.
        return after._replace(clients=clients), metrics

    def _released(
        self,
        state: ServerState,
        totals: Contribution | None,
        key: PRNGKeyArray,
        draws: Draws,
        server_step: Callable[..., tuple[ServerState, RoundMetrics]],
    ) -> tuple[ServerState, RoundMetrics]:
        trained, totals = self._with_new_cohort(self.trained(state), draws.marks, totals)
        census = self._needed_of(draws.census, totals)
        with self.placement.tracing():  # A user's own mesh may be another.
            trained, noise_key = self.noise_keys.serve(trained, key, draws.marks, totals)
        inputs = RoundInputs(key, noise_key, self._rates, *census)
        after, metrics = self.placement.in_turn(server_step(trained, totals, inputs))
        self.noise_keys.note_result(after)
        return _with_frozen_weights(after, state.params), metrics

    def _needed_of(self, census: Census, totals: Contribution | None) -> Census:
        """A round is not compiled for figures that it does not read."""
        reporting = census.reporting if self.private_sum.fewest else None
        if self.algorithm.training.correction is None or totals is None:
            return Census(reporting)
        return Census(reporting, self.memories.mean_weight(census.mean_weight, totals.tally))

    def _with_new_cohort(
        self, state: ServerState, marks: Marks, totals: Contribution | None
    ) -> tuple[ServerState, Contribution | None]:
        """`state` with the cohort's number. Go on with these `totals`, which wait for the check."""
        if not (marks.identities or marks.numbers or marks.clients):
            return state, totals
        # A state that was put together by hand has taken one cohort in each of its rounds.
        last = state.round - 1 if state.last_cohort is None else state.last_cohort
        facts = (marks, last, state.round)
        if has_tracers(facts):
            number, totals = self._jitted_check(facts, totals)
        else:
            number = on_host(new_number, COHORT_NUMBER, *facts)
        is_recorded = marks.numbers and state.last_cohort is not None
        return state._replace(last_cohort=number) if is_recorded else state, totals

    def unguarded_round(
        self,
        state: ServerState,
        wave: DenseWave,
        key: PRNGKeyArray,
        noise_key: PRNGKeyArray,
        census: Census | None = None,
    ) -> tuple[ServerState, RoundMetrics]:
        """What `round` compiles, without its checks or its secret. No ε holds for it alone."""
        inputs = RoundInputs(key, noise_key, self._rates, *(census or Census()))
        self.private_sum.require_whole(state.privacy)
        by_device = functools.partial(self._train_cohort, state, wave)
        return self._server.round(self.trained(state), by_device, inputs)

    def _sums(self, state: ServerState, wave: DenseWave, key: PRNGKeyArray) -> Contribution:
        self.private_sum.require_whole(state.privacy)
        sent = self.algorithm.broadcast(self.trained(state), key, self._rates)
        return self._train_cohort(state, wave, sent)

    def _train_cohort(self, state: ServerState, wave: DenseWave, sent: Broadcast) -> Contribution:
        return self._global_executor(sent._replace(params=state.params), [wave])

    def _new_draws(self, state: ServerState) -> Draws:
        noise = self.noise if self.noise_keys.is_noisy else None
        remembers, by_examples = state.clients is not None, self.algorithm.weighting == "examples"
        corrects = self.algorithm.training.correction is not None
        return Draws(self._planned, self.cohort_size, noise, remembers, by_examples, corrects)

    @property
    def _owner(self) -> str | None:
        """Tells the clients of one private training from another's."""
        secret = self.noise_keys.secret
        return None if secret is None else check_value(bytes(secret))


def _with_frozen_weights(state: ServerState, params: PyTree) -> ServerState:
    """Put the frozen weights back here: a jitted call would copy them."""
    return state._replace(params=with_frozen(state.params, params))
