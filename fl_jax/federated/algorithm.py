"""Federated averaging with user-level differential privacy, as in arXiv:2310.00098.

A round has five steps, each a method below:

    sent = broadcast(state)                         # 1. The server sends its weights to a cohort.
    for client in cohort:
        local = start(sent)                         # 2. Each client trains on its own data,
        local = recall(sent, local, client.memory)  #    with whatever it remembers,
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

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from fl_jax.execution.batches import WithBatch
from fl_jax.execution.wave import Client
from fl_jax.federated.client import Broadcast, LocalState, LocalTraining, encoding_key, rounding_key
from fl_jax.federated.memory import Memory, Remembered
from fl_jax.federated.metrics import Contribution, RoundMetrics, Tally
from fl_jax.federated.server import Rates, ServerOptimizer, ServerState
from fl_jax.privacy.aggregator import Codec
from fl_jax.privacy.enforcement import Enforced
from fl_jax.privacy.private_sum import PrivateSum, SumState
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.carried import in_types_of
from fl_jax.trees.layers import byte_count
from fl_jax.trees.norms import all_finite, widen
from fl_jax.trees.stacks import unstack


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """The server's part sees only the weights that it trains. Clients get the others too.

    Attributes:
      codec: A user's aggregator, which encodes each update and decodes their mean.
      weighting: With "examples", the mean is by the clients' weights, and not over S.
      population: K, over which a correction's messages are averaged.
    """

    local: LocalTraining
    private_sum: PrivateSum
    server: ServerOptimizer
    codec: Codec | None = None
    weighting: Literal["equal", "examples"] = "equal"
    population: int | None = None

    def init(self, state: ServerState, earlier: SumState) -> ServerState:
        """`state` with a fresh optimizer. `earlier` is the private sum's, from an earlier phase."""
        weights, correction = widen(state.params), self.local.correction
        return self.server.init(state)._replace(
            privacy=self.private_sum.init(weights).after(earlier),
            aggregator=self.codec.init(weights) if self.codec else None,
            correction=correction.init(unstack(weights)) if correction else None,
        )

    def first_memory(self, params: PyTree) -> Memory:
        """That of a client who has never trained, from all the weights."""
        weights, correction = widen(self.local.shared(params)), self.local.correction
        return Memory(
            self.local.local_layers(params, widen(self.local.trained(params))),
            correction and jax.tree.map(jnp.asarray, correction.init_client(unstack(weights))),
            self.codec and self.codec.init_client(weights),
        )

    def bytes_per_client(self, weights: PyTree) -> int:
        """What one sends in a round."""
        weights = jax.eval_shape(widen, weights)
        update = self.codec.bytes_sent(weights) if self.codec else byte_count(weights)
        if modular_sum := self.private_sum.modular_sum(weights):
            update = modular_sum.bytes_per_client
        if (correction := self.local.correction) is None:
            return update

        def message(weights: PyTree) -> PyTree:
            state, memory = correction.init(weights), correction.init_client(weights)
            return correction.finish(weights, state, memory)[0]

        return update + byte_count(jax.eval_shape(lambda x: message(unstack(x)), weights))

    # Step 1

    def broadcast(self, state: ServerState, key: PRNGKeyArray, rates: Rates) -> Broadcast:
        return Broadcast(
            state.params,
            state.privacy.bound,
            state.aggregator,
            round_key(key, Purpose.LOCAL_TRAINING, state.round),
            rates.client,
            state.correction,
            self._signs(widen(self.local.shared(state.params)), key, state.round),
        )

    def _signs(self, weights: PyTree, key: PRNGKeyArray, number: Array) -> Array | None:
        modular_sum = self.private_sum.modular_sum(weights)
        return modular_sum.signs(round_key(key, Purpose.ROTATION, number)) if modular_sum else None

    # Step 2, on a client

    def start(self, sent: Broadcast, example: PyTree) -> LocalState:
        memory = self.first_memory(sent.params)._replace(local=None)
        return self.local.start(sent, example)._replace(memory=memory)

    def recall(self, sent: Broadcast, local: LocalState, memory: Memory) -> LocalState:
        return self.local.recall(sent, local, memory)

    def step(
        self, sent: Broadcast, local: LocalState, client: Client, with_batch: WithBatch
    ) -> LocalState:
        return self.local.step(sent, local, client, with_batch)

    def footprint(self, sent: Broadcast, example: PyTree) -> tuple[Callable[[], int], int]:
        return self.local.footprint(sent, example)

    # Step 3, on a client

    def finish(
        self, sent: Broadcast, local: LocalState, client: Client
    ) -> tuple[Contribution, PyTree]:
        """What the client adds to the sum, and what it remembers."""
        contribution, _, memory = self.outcome(sent, local, client)
        if not jax.tree.leaves(memory):
            return contribution, None
        return contribution, Remembered(client.id, contribution.tally.steps > 0, memory)

    def outcome(
        self, sent: Broadcast, local: LocalState, client: Client
    ) -> tuple[Contribution, Enforced, Memory]:
        clipped, unsent = self.clip(sent, local, client)
        message, for_correction = self.local.message(sent, local)
        memory = Memory(self.local.local_layers(sent.params, local.params), for_correction, unsent)
        clipped = clipped._replace(usable=clipped.usable & all_finite((memory, message)))

        most = jnp.inf if self.weighting == "examples" else 1  # More would pass the bound.
        tally = Tally.of_client(local, clipped, jnp.clip(jnp.nan_to_num(client.weight), 0, most))
        update = optax.tree.cast_like(
            optax.tree.scale(tally.weight, clipped.update), clipped.update
        )
        if (modular_sum := self.private_sum.modular_sum(update)) and sent.signs is not None:
            update = modular_sum.encode(update, sent.signs, rounding_key(sent.key, client))
        message = jax.tree.map(lambda x: jnp.where(tally.steps > 0, tally.weight * x, 0), message)
        return Contribution(update, tally, message), clipped, memory

    def clip(self, sent: Broadcast, local: LocalState, client: Client) -> tuple[Enforced, PyTree]:
        """The update, within the bound whatever a user's code does, and the aggregator's memory."""
        update = self.local.update(sent, local)
        clipped = self.private_sum.clip(update, sent.bound)
        if self.codec is None:
            return clipped, None
        encoded, memory = self.codec.encode(
            clipped.update, sent.aggregator, encoding_key(sent.key, client), local.memory.aggregator
        )
        return self.private_sum.hold_within_bound(update, encoded, sent.bound), memory

    # Step 4, on the server

    def total(self, by_device: Contribution | None, weights: PyTree) -> Contribution:
        """`by_device` is None for a round that had no wave."""
        modular_sum = self.private_sum.modular_sum(weights)
        nothing = modular_sum.zeros() if modular_sum else optax.tree.zeros_like(widen(weights))
        return Contribution.of_all(by_device, nothing)

    def noisy_mean(
        self,
        state: ServerState,
        total: Contribution,
        key: PRNGKeyArray,
        noise_key: PRNGKeyArray,
        reporting: ArrayLike,
    ) -> tuple[PyTree, ServerState]:
        """Under noise, the server learns nothing else of the clients."""
        weights, privacy = widen(state.params), state.privacy
        if modular_sum := self.private_sum.modular_sum(weights):
            total = total._replace(
                update=modular_sum.with_noise(total.update, noise_key, reporting)
            )
        total = self.of_a_full_cohort(self.as_weights(total, state, key))
        mean, privacy = self.private_sum.release(
            total.update, total.tally.votes, privacy, noise_key
        )
        mean, aggregator = optax.tree.cast_like(mean, weights), state.aggregator
        if self.codec is not None:
            own_key = round_key(key, Purpose.DECODING, state.round)
            mean, aggregator = self.codec.decode(mean, aggregator, own_key)
        return mean, state._replace(privacy=privacy, aggregator=aggregator)

    def as_weights(
        self, total: Contribution, state: ServerState, key: PRNGKeyArray
    ) -> Contribution:
        """With a sum of integers turned back into an update."""
        weights, signs = widen(state.params), self._signs(state.params, key, state.round)
        if (modular_sum := self.private_sum.modular_sum(weights)) and signs is not None:
            return total._replace(update=modular_sum.decode(total.update, signs, weights))
        return total

    def of_a_full_cohort(self, total: Contribution) -> Contribution:
        """The sum, which S then divides. A mean by examples has no noise, and is scaled to suit."""
        if self.weighting == "equal":
            return total
        size, tally = self.private_sum.cohort_size, total.tally
        update = optax.tree.scale(size / jnp.where(tally.weight > 0, tally.weight, 1), total.update)
        voters = jnp.maximum(tally.clients - tally.non_finite, 1)
        votes = tally.votes * size * (1 - self.private_sum.drop_out) / voters
        return total._replace(update=update, tally=tally._replace(votes=votes))

    # Step 5, on the server

    def update_server(
        self, state: ServerState, mean: PyTree, metrics: RoundMetrics, rates: Rates
    ) -> ServerState:
        return self.server.step(state, mean, metrics, rates.server)._replace(round=state.round + 1)

    def update_correction(
        self, state: ServerState, messages: PyTree, mean_weight: ArrayLike
    ) -> ServerState:
        """The messages are weighed as the updates are, or the correction would undo the weights."""
        if not (self.local.correction and self.population) or messages is None:
            return state
        mean = optax.tree.scale(1 / (self.population * mean_weight), messages)
        after = self.local.correction.update(state.correction, mean)
        after = in_types_of(state.correction, after, "A correction's state")
        return state._replace(correction=after)

    def unless_too_few(
        self, before: ServerState, after: ServerState, reporting: ArrayLike
    ) -> ServerState:
        """A round whose clients have added too little noise between them releases nothing."""
        if (fewest := self.private_sum.fewest) is None:
            return after
        return optax.tree.where(
            jnp.asarray(reporting) >= fewest, after, before._replace(round=after.round)
        )
