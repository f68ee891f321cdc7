"""Sums the clipped updates of a cohort: over devices, over chunks, and side by side in a chunk."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.federated.client import Broadcast, LocalState, LocalTraining, encoding_key
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import Tally
from fl_jax.federated.placement import Placement
from fl_jax.privacy.aggregator import Aggregator
from fl_jax.privacy.enforcement import Enforced, enforce
from fl_jax.privacy.private_sum import PrivateSum
from fl_jax.trees.norms import widen
from fl_jax.trees.rows import as_row, first_row, side_by_side, sum_rows


class Contribution(NamedTuple):
    """What one client, or several together, bring to a round.

    Attributes:
      update: The sum of their weighted and bounded updates.
      tally: The sums behind the round's metrics.
      records: What `Aggregation.observe` made of each of them.
    """

    update: PyTree
    tally: Tally
    records: PyTree


def _observe_nothing(local: LocalState, update: PyTree, enforced: Enforced) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Aggregation:
    """Adds clients to a running sum of updates.

    Each device keeps its own sum and tally, as one row of [devices, ...] arrays, so that adding
    clients needs no communication. Summing those rows is the round's one all-reduce.

    Attributes:
      observe: (a client's last state, its update, that bounded) -> what to record of the client.
    """

    training: LocalTraining
    private_sum: PrivateSum
    placement: Placement
    clients_per_chunk: int | None
    aggregator: Aggregator | None = None
    observe: Callable[[LocalState, PyTree, Enforced], PyTree] = _observe_nothing

    def zeros(self, params: PyTree) -> PyTree:
        """Each device's sum, before any client."""

        def on_device(trained: PyTree) -> PyTree:
            return as_row(optax.tree.zeros_like(widen(trained)))

        return self.placement.on_each_device(on_device)(self.training.trained(params))

    def add(self, sums: PyTree, sent: Broadcast, cohort: Cohort) -> Contribution:
        """Trains the cohort's clients and adds their updates. Memory follows the chunk."""

        def on_device(sent: Broadcast, own_sum: PyTree, cohort: Cohort) -> Contribution:
            total = self._add_chunks(first_row(own_sum), sent, cohort)
            return Contribution(as_row(total.update), as_row(total.tally), total.records)

        return self.placement.on_each_device(on_device)(sent, sums, self._dealt(cohort))

    def start(self, sent: Broadcast, cohort: Cohort) -> LocalState:
        """Fresh states for clients whose steps span several waves."""

        def on_device(sent: Broadcast, cohort: Cohort) -> LocalState:
            def start(client: Cohort) -> LocalState:
                return self.training.start(sent, first_row(client.batches))

            return side_by_side(start, cohort)

        return self.placement.on_each_device(on_device)(sent, self._dealt(cohort))

    def advance(self, states: LocalState, sent: Broadcast, cohort: Cohort) -> LocalState:
        """Takes the started clients through one more wave of steps."""

        def on_device(sent: Broadcast, states: LocalState, cohort: Cohort) -> LocalState:
            def train(local: LocalState, client: Cohort) -> LocalState:
                return self.training.train(local, sent, client)

            return side_by_side(train, states, cohort)

        return self.placement.on_each_device(on_device)(sent, states, self._dealt(cohort))

    def collect(
        self, sums: PyTree, sent: Broadcast, states: LocalState, cohort: Cohort
    ) -> Contribution:
        """Adds the updates of the started clients, whose last wave was `cohort`."""

        def on_device(
            sent: Broadcast, own_sum: PyTree, states: LocalState, cohort: Cohort
        ) -> Contribution:
            def finish(local: LocalState, client: Cohort) -> Contribution:
                return self.contribution(sent, local, client)

            each = side_by_side(finish, states, cohort)
            update = optax.tree.add(first_row(own_sum), sum_rows(each.update))
            return Contribution(as_row(update), as_row(sum_rows(each.tally)), each.records)

        return self.placement.on_each_device(on_device)(sent, sums, states, self._dealt(cohort))

    def chunk_width(self, params: PyTree, batch: PyTree, key: PRNGKeyArray, clients: int) -> int:
        """How many of its `clients` a device trains at once, if their batches are like this one."""
        if self.clients_per_chunk:
            return min(self.clients_per_chunk, clients)
        widest = self.placement.default_chunk_width(
            lambda: self.training.working_bytes(params, batch, key),
            self.training.shared_bytes(params),
        )
        # In powers of two, so that like shapes get the same width and can share a program.
        chunks = -(-clients // 2 ** int(math.log2(widest)))
        return -(-clients // chunks)

    def _add_chunks(self, own_sum: PyTree, sent: Broadcast, cohort: Cohort) -> Contribution:
        """One device's clients, a chunk at a time."""
        chex.assert_equal_shape_prefix(jax.tree.leaves(cohort), 1)
        clients, batch = len(cohort.step_mask), first_row(first_row(cohort.batches))
        width = self.chunk_width(sent.params, batch, sent.key, clients)
        # Longest first: clients of like length share a chunk, and the padding is never reached.
        steps = cohort.step_mask.sum(axis=1)
        order = jnp.pad(jnp.argsort(-steps), (0, -clients % width), constant_values=clients)
        chunks = order.reshape(-1, width)
        start = self.training.start(sent, batch)

        def one_client(index: Array) -> Contribution:
            client = jax.tree.map(lambda x: x.at[index].get(mode="clip"), cohort)
            client = dataclasses.replace(client, step_mask=client.step_mask & (index < clients))
            local = self.training.train(start, sent, client)
            return self.contribution(sent, local, client)

        def add_chunk(number: Array, total: Contribution) -> Contribution:
            def store(records: Array, of_chunk: Array) -> Array:
                return records.at[chunks[number]].set(of_chunk, mode="drop")

            each = side_by_side(one_client, chunks[number])
            return Contribution(
                update=optax.tree.add(total.update, sum_rows(each.update)),
                tally=optax.tree.add(total.tally, sum_rows(each.tally)),
                records=jax.tree.map(store, total.records, each.records),
            )

        records = self.blank_records(sent, start, (clients,))
        before = Contribution(own_sum, Tally.zero(start.aux_sum), records)
        real_chunks = -(-jnp.count_nonzero(steps) // width)
        return jax.lax.fori_loop(0, real_chunks, add_chunk, before)

    def contribution(self, sent: Broadcast, local: LocalState, client: Cohort) -> Contribution:
        """A trained client's part. Its update is within the bound, whatever `encode` does."""
        update = self.training.update(sent.params, local)
        bound = self.private_sum.bound if sent.bound is None else sent.bound
        enforced = self.private_sum.clip(update, sent.bound)
        if self.aggregator is not None:
            key = encoding_key(sent.key, client)
            encoded = self.aggregator.encode(enforced.update, sent.aggregator_state, key)
            enforced = enforce(update, encoded, bound)

        is_real = local.steps > 0
        is_counted = is_real & enforced.usable
        length = enforced.length.astype("float32")
        is_clipped = is_counted & (length > (jnp.inf if bound is None else bound))

        def if_counted(value: Array) -> Array:
            return jnp.where(is_counted, value, 0)

        tally = Tally(
            clients=is_real.astype("int32"),
            non_finite=(is_real & ~enforced.usable).astype("int32"),
            clipped=is_clipped.astype("int32"),
            steps=if_counted(local.steps),
            loss=if_counted(local.loss_sum),
            update_norm=if_counted(length),
            aux=jax.tree.map(if_counted, local.aux_sum),
        )
        weight = jnp.where(is_real, client.weights, 0)
        weighted = optax.tree.cast_like(optax.tree.scale(weight, enforced.update), update)
        return Contribution(weighted, tally, self.observe(local, update, enforced))

    def blank_records(self, sent: Broadcast, local: LocalState, shape: tuple[int, ...]) -> PyTree:
        """Room for what `observe` makes of an array of clients."""
        if self.observe is _observe_nothing:  # Spares tracing a client twice.
            return None
        client = Cohort(None, None, client_ids=jnp.uint32(0), weights=jnp.float32(0))
        one = jax.eval_shape(self.contribution, sent, local, client).records
        return jax.tree.map(lambda x: jnp.zeros((*shape, *x.shape), x.dtype), one)

    def _dealt(self, cohort: Cohort) -> Cohort:
        return cohort.completed().padded(self.placement.size)
