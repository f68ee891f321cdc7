"""Federated averaging with user-level differential privacy, as in arXiv:2310.00098.

A round has five steps, each a method below:

    sent = broadcast(state)                         # 1. The server sends its weights to a cohort.
    for client in cohort:
        local = start(sent)                         # 2. Each client trains on its own data,
        for batch in client.batches:
            local = step(sent, local, batch)
        total += finish(sent, local)                # 3. and clips its update.
    mean = noisy_mean(state, total)                 # 4. The sum gets noise, and is divided by S.
    state = update_server(state, mean)              # 5. The optimizer takes that for a gradient.

The executor is that loop over clients and batches. `round.py` jits the whole.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.execution.for_each_client import WithBatch
from fl_jax.execution.wave import Client
from fl_jax.federated.client import Broadcast, LocalState, LocalTraining, encoding_key
from fl_jax.federated.metrics import Contribution, RoundMetrics, Tally
from fl_jax.federated.server import Rates, ServerOptimizer, ServerState
from fl_jax.privacy.aggregator import Codec
from fl_jax.privacy.enforcement import Enforced
from fl_jax.privacy.private_sum import PrivateSum, SumState
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.norms import widen


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """The server's part sees only the trained weights. Clients get the frozen ones too.

    Attributes:
      codec: A user's aggregator, which encodes each update and decodes their mean.
      weighting: With "examples", the mean is by the clients' weights, and not over S.
    """

    local: LocalTraining
    private_sum: PrivateSum
    server: ServerOptimizer
    codec: Codec | None = None
    weighting: Literal["equal", "examples"] = "equal"

    def init(self, state: ServerState, earlier: SumState) -> ServerState:
        """`state` with a fresh optimizer. `earlier` is the private sum's, from an earlier phase."""
        weights = widen(state.params)
        return self.server.init(state)._replace(
            privacy=self.private_sum.init(weights).after(earlier),
            aggregator=self.codec.init(weights) if self.codec else None,
        )

    # Step 1

    def broadcast(self, state: ServerState, key: PRNGKeyArray, rates: Rates) -> Broadcast:
        key = round_key(key, Purpose.LOCAL_TRAINING, state.round)
        return Broadcast(state.params, state.privacy.bound, state.aggregator, key, rates.client)

    # Step 2, on a client

    def start(self, sent: Broadcast, example: PyTree) -> LocalState:
        return self.local.start(sent, example)

    def step(
        self, sent: Broadcast, local: LocalState, client: Client, with_batch: WithBatch
    ) -> LocalState:
        return self.local.step(sent, local, client, with_batch)

    def memory(self, sent: Broadcast, example: PyTree) -> tuple[Callable[[], int], int]:
        return self.local.memory(sent, example)

    # Step 3, on a client

    def clip(self, sent: Broadcast, update: PyTree, client: Client) -> Enforced:
        """The result is within the bound, whatever a user's rule or aggregator does."""
        clipped = self.private_sum.clip(update, sent.bound)
        if self.codec is None:
            return clipped
        encoded = self.codec.encode(clipped.update, sent.aggregator, encoding_key(sent.key, client))
        return self.private_sum.hold_within_bound(update, encoded, sent.bound)

    def finish(
        self, sent: Broadcast, local: LocalState, client: Client
    ) -> tuple[Contribution, PyTree]:
        """What the client adds to the sum. Nothing is kept of it from round to round."""
        clipped = self.clip(sent, self.local.update(sent, local), client)
        return self.contribution(local, clipped, client), None

    def contribution(self, local: LocalState, clipped: Enforced, client: Client) -> Contribution:
        most = jnp.inf if self.weighting == "examples" else 1  # More would pass the bound.
        tally = Tally.of_client(local, clipped, jnp.clip(jnp.nan_to_num(client.weight), 0, most))
        weighted = optax.tree.scale(tally.weight, clipped.update)
        return Contribution(optax.tree.cast_like(weighted, clipped.update), tally)

    # Step 4, on the server

    def noisy_mean(
        self, state: ServerState, total: Contribution, key: PRNGKeyArray, noise_key: PRNGKeyArray
    ) -> tuple[PyTree, ServerState]:
        """Under noise, the server learns nothing else of the clients."""
        weights, total = widen(state.params), self.of_a_full_cohort(total)
        mean, privacy = self.private_sum.release(
            total.update, total.tally.votes, state.privacy, noise_key
        )
        mean, aggregator = optax.tree.cast_like(mean, weights), state.aggregator
        if self.codec is not None:
            own_key = round_key(key, Purpose.DECODING, state.round)
            mean, aggregator = self.codec.decode(mean, aggregator, own_key)
        return mean, state._replace(privacy=privacy, aggregator=aggregator)

    def of_a_full_cohort(self, total: Contribution) -> Contribution:
        """The sum, which S then divides. A mean by examples has no noise, and is scaled to suit."""
        if self.weighting == "equal":
            return total
        size, tally = self.private_sum.cohort_size, total.tally
        update = optax.tree.scale(size / jnp.where(tally.weight > 0, tally.weight, 1), total.update)
        voters = jnp.maximum(tally.clients - tally.non_finite, 1)
        votes = tally.votes * size * (1 - self.private_sum.drop_out) / voters
        return Contribution(update, tally._replace(votes=votes))

    # Step 5, on the server

    def update_server(
        self, state: ServerState, mean: PyTree, metrics: RoundMetrics, rates: Rates
    ) -> ServerState:
        state = self.server.step(state, mean, metrics, rates.server)
        return state._replace(round=state.round + 1)
