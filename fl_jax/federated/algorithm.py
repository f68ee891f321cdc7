"""Federated averaging with user-level differential privacy, as in arXiv:2310.00098.

Begin at `Algorithm.round`. The executor is its loop over clients, and `round.py` jits the whole.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.execution.batches import WithBatch
from fl_jax.execution.wave import Participant
from fl_jax.federated.client import Broadcast, LocalState, LocalTraining, Memory, Remembered
from fl_jax.federated.correction import after_messages
from fl_jax.federated.metrics import Contribution, RoundMetrics, Tally
from fl_jax.federated.server import Rates, RoundInputs, ServerOptimizer, ServerState
from fl_jax.privacy.aggregator import Codec
from fl_jax.privacy.clipping import Enforced
from fl_jax.privacy.private_sum import PrivateSum, SumState
from fl_jax.privacy.seeds import Purpose, round_key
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

    training: LocalTraining
    private_sum: PrivateSum
    server: ServerOptimizer
    codec: Codec | None = None
    weighting: Literal["equal", "examples"] = "equal"
    population: int | None = None

    def round(
        self,
        state: ServerState,
        sum_over_cohort: Callable[[Broadcast], Contribution],
        inputs: RoundInputs,
        lay_out: Callable[[PyTree], PyTree],
    ) -> tuple[ServerState, RoundMetrics]:
        """The paper's five steps. `lay_out` divides arrays among devices, and changes no value."""
        # 1. The server sends its weights to a cohort.
        sent = self.broadcast(state, inputs.key, inputs.rates)
        # 2. Each client trains on its own data, in `step`, and 3. clips its update, in `finish`.
        total = lay_out(sum_over_cohort(sent))
        # 4. The sum gets its noise, and is divided by S.
        mean, after = lay_out(self.noisy_mean(state, sent, total, inputs))
        # 5. The server's optimizer takes that mean for a gradient.
        metrics = RoundMetrics.of(total.tally, self.bytes_per_client(state.params))
        after = self.server.step(after, mean, metrics, inputs.rates.server)

        if (correction := self.training.correction) and self.population:
            weight = self.population * inputs.mean_weight
            kept = after_messages(correction, state.correction, total.message, weight)
            after = after._replace(correction=kept)
        after = self.private_sum.unless_too_few(inputs.reporting_of(total), lay_out(after), state)
        return after._replace(round=state.round + 1), metrics

    def init(self, state: ServerState, earlier: SumState) -> ServerState:
        """`state` with a fresh optimizer. `earlier` is the private sum's, from an earlier phase."""
        weights, correction = widen(state.params), self.training.correction
        return self.server.init(state)._replace(
            privacy=self.private_sum.init(weights).after(earlier),
            aggregator=self.codec.init(weights) if self.codec else None,
            correction=correction.init(unstack(weights)) if correction else None,
        )

    def broadcast(self, state: ServerState, key: PRNGKeyArray, rates: Rates) -> Broadcast:
        terms = self.private_sum.terms(state.privacy, state.params, key, state.round)
        key = round_key(key, Purpose.LOCAL_TRAINING, state.round)
        sent = Broadcast(state.params, terms, state.aggregator, key, rates.client, state.correction)
        return sent._replace(round=state.round)

    @property
    def client_part(self) -> object:
        """All that a client's functions read, which decides whether they are compiled anew."""
        summing = (self.private_sum.client_part, self.codec, self.weighting)
        return type(self).finish, self.training, summing

    def first_memory(self, params: PyTree) -> Memory:
        """That of a client who has never trained."""
        unsent = self.codec and self.codec.init_client(widen(self.training.shared(params)))
        return self.training.first_memory(params)._replace(aggregator=unsent)

    def start(self, sent: Broadcast, example: PyTree) -> LocalState:
        return self.training.start(sent, example, self.first_memory(sent.params))

    def recall(self, sent: Broadcast, own: LocalState, memory: Memory) -> LocalState:
        return self.training.recall(sent, own, memory)

    def step(
        self, sent: Broadcast, own: LocalState, client: Participant, with_batch: WithBatch
    ) -> LocalState:
        return self.training.step(sent, own, client, with_batch)

    def footprint(self, sent: Broadcast, example: PyTree) -> tuple[Callable[[], int], int]:
        return self.training.footprint(sent, example)

    def finish(
        self, sent: Broadcast, own: LocalState, client: Participant
    ) -> tuple[Contribution, PyTree]:
        """What the client adds to the sum, and what it remembers."""
        contribution, _, memory = self.outcome(sent, own, client)
        remembered = Remembered(client.id, contribution.tally.steps > 0, memory)
        return contribution, remembered if jax.tree.leaves(memory) else None

    def outcome(
        self, sent: Broadcast, own: LocalState, client: Participant
    ) -> tuple[Contribution, Enforced, Memory]:
        update, unsent = self.training.update(sent, own), None
        clipped = self.private_sum.clip(update, sent.terms.bound)
        if self.codec:  # A user's code comes between two clippings, so it cannot pass the bound.
            key, kept = sent.encoding_key(client), own.memory.aggregator
            encoded, unsent = self.codec.encode(clipped.update, sent.aggregator, key, kept)
            clipped = self.private_sum.hold_within_bound(update, encoded, sent.terms.bound)
        message, for_correction = self.training.message(sent, own)
        memory = Memory(self.training.local_layers(sent.params, own.params), for_correction, unsent)
        clipped = clipped._replace(usable=clipped.usable & all_finite((memory, message)))

        most = jnp.inf if self.weighting == "examples" else 1  # More would pass the bound.
        tally = Tally.of_client(own, clipped, jnp.clip(jnp.nan_to_num(client.weight), 0, most))
        weighted = optax.tree.scale(tally.weight, clipped.update)
        weighted = optax.tree.cast_like(weighted, clipped.update)
        term = self.private_sum.encode(weighted, sent.terms, sent.rounding_key(client))
        message = jax.tree.map(lambda x: jnp.where(tally.steps > 0, tally.weight * x, 0), message)
        return Contribution(term, tally, message), clipped, memory

    def noisy_mean(
        self, state: ServerState, sent: Broadcast, total: Contribution, inputs: RoundInputs
    ) -> tuple[PyTree, ServerState]:
        """Under noise, the server learns nothing else of the clients."""
        weights, aggregator, total = widen(state.params), state.aggregator, self.weighed(total)
        received = total.received(sent.terms, inputs.reporting_of(total))
        mean, privacy = self.private_sum.release(received, weights, state.privacy, inputs.noise_key)
        mean = optax.tree.cast_like(mean, weights)
        if self.codec:
            key = round_key(inputs.key, Purpose.DECODING, state.round)
            mean, aggregator = self.codec.decode(mean, aggregator, key)
        return mean, state._replace(privacy=privacy, aggregator=aggregator)

    def weighed(self, total: Contribution) -> Contribution:
        """The sum, which S then divides. A mean by examples has no noise, and is scaled to suit."""
        size, drop_out = self.private_sum.cohort_size, self.private_sum.drop_out
        return total if self.weighting == "equal" else total.scaled_to(size, drop_out)

    def bytes_per_client(self, weights: PyTree) -> int:
        """What one sends in a round."""
        weights = jax.eval_shape(widen, weights)
        update = self.private_sum.bytes_sent(weights, self.codec)
        return update + self.training.message_bytes(weights)
