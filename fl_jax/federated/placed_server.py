"""The server's part of a round as programs on the devices, with each array's place."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.execution.placement import Placement
from fl_jax.execution.sharding import shardings_of
from fl_jax.federated.algorithm import Algorithm
from fl_jax.federated.client import Broadcast
from fl_jax.federated.guards import Marks, new_number
from fl_jax.federated.metrics import Contribution, RoundMetrics
from fl_jax.federated.noise_keys import on_host, totals_of
from fl_jax.federated.server import SENT_TO_CLIENTS, Rates, RoundInputs, ServerState
from fl_jax.privacy.private_sum import SumState
from fl_jax.trees.norms import widen

COHORT_NUMBER = jax.ShapeDtypeStruct((), np.int32)


@dataclasses.dataclass(frozen=True)
class PlacedServer:
    """What the server jits. Plans may share these programs, so it holds no secret and no count."""

    algorithm: Algorithm
    placement: Placement

    def broadcast(self, state: ServerState, key: PRNGKeyArray, rates: Rates) -> Broadcast:
        return self.algorithm.broadcast(state, key, rates)._replace(params=None)

    def checked_on_each_device(
        self, facts: tuple[Marks, Array, Array], totals: Contribution
    ) -> tuple[Array, Contribution]:
        """All fail together, between two exchanges. One that waited for another would abort."""

        def check(facts: PyTree, finished: PyTree) -> Array:
            return on_host(lambda facts, _: new_number(*facts), COHORT_NUMBER, facts, finished)

        whole = PartitionSpec()
        number = jax.shard_map(
            check, mesh=self.placement.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )(facts, jax.lax.stop_gradient(totals_of(totals)))
        return number, jax.tree.map(lambda x: jnp.where(number > facts[1], x, 0), totals)

    def init(self, state: ServerState, earlier: SumState) -> ServerState:
        return self.laid_out(self.algorithm.init(state, earlier))

    def step(
        self, state: ServerState, totals: Contribution | None, inputs: RoundInputs
    ) -> tuple[ServerState, RoundMetrics]:
        """The round of clients who have trained already."""
        return self.round(state, lambda _: totals, inputs)

    def round(
        self,
        state: ServerState,
        by_device: Callable[[Broadcast], Contribution | None],
        inputs: RoundInputs,
    ) -> tuple[ServerState, RoundMetrics]:
        """Adding the devices' sums is the round's one all-reduce. Each then steps its own slice."""
        nothing = self.algorithm.private_sum.zeros(widen(state.params))
        state, metrics = self.algorithm.round(
            state,
            lambda sent: Contribution.of_all(by_device(sent), nothing),
            inputs,
            self.placement.keep_divided,
        )
        return self.laid_out(state), self.placement.keep_placed(metrics)

    def laid_out(self, state: ServerState) -> ServerState:
        """With the same types and placement in every round, so that none recompiles."""
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
        return jax.lax.with_sharding_constraint(state, state_shardings(state, self.placement))


def state_shardings(state: ServerState, placement: Placement) -> ServerState:
    """The replicas divide what only the server needs."""
    for_each_replica = shardings_of(state, placement.mesh, placement.chosen)
    # Of several processes, any one may read or save the state.
    if placement.is_multi_process:
        return for_each_replica
    sent = {name: getattr(for_each_replica, name) for name in SENT_TO_CLIENTS}
    return placement.division_of(state)._replace(**sent)
