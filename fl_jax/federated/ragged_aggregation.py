"""Trains the clients of ragged waves, and adds their updates.

One program holds every shape of a menu, and has no collective. So each device follows its own
steps at its own pace, and meets the others only at the end of the wave.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from fl_jax.federated.aggregation import Aggregation, Contribution
from fl_jax.federated.client import Broadcast, LocalState
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import Tally
from fl_jax.federated.ragged import RaggedWave
from fl_jax.trees.rows import as_row, first_row, side_by_side, sum_rows


@dataclasses.dataclass(frozen=True)
class RaggedAggregation:
    """`Aggregation` for `RaggedWave`s.

    A wave may end in the middle of a chunk. Its clients' states then wait in `held`, whose leaves
    are [devices, width, ...].
    """

    aggregation: Aggregation

    def nobody(self, sent: Broadcast, wave: RaggedWave) -> LocalState:
        """What is held before the first wave."""

        def on_device(sent: Broadcast, wave: RaggedWave) -> LocalState:
            own = first_row(wave)
            batch = own.batch(first_row(own.buffers), step=0, shape=0)
            fresh = self.aggregation.training.start(sent, batch)
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (1, wave.width, *x.shape)), fresh)

        return self.aggregation.placement.on_each_device(on_device)(sent, wave)

    def add(
        self, sums: PyTree, held: LocalState, sent: Broadcast, wave: RaggedWave
    ) -> tuple[Contribution, LocalState]:
        """Takes the wave's steps, and adds the updates of the clients who finish in it."""

        def on_device(sent: Broadcast, *own: PyTree) -> tuple[Contribution, LocalState]:
            return as_row(self._add_stints(sent, *first_row(own)))

        return self.aggregation.placement.on_each_device(on_device)(sent, sums, held, wave)

    def train_together(self, local: LocalState, sent: Broadcast, client: Cohort) -> LocalState:
        """One client's steps on all devices. XLA divides the work as the batches' rows are."""
        trained = self.aggregation.training.train(local, sent, client)
        return self.aggregation.placement.keep_replicated(trained)

    def start_together(self, sent: Broadcast, client: Cohort) -> LocalState:
        fresh = self.aggregation.training.start(sent, first_row(client.batches))
        return self.aggregation.placement.keep_replicated(fresh)

    def hand_over(self, held: LocalState | None, local: LocalState, heir: Array) -> LocalState:
        """Gives a client whom all devices have trained to one of them. Nothing is sent."""
        placement = self.aggregation.placement

        def on_device(shared: tuple[LocalState, Array], held: LocalState | None) -> LocalState:
            local, heir = shared
            mine = as_row(as_row(local))
            return mine if held is None else _where(placement.own_index() == heir, mine, held)

        return placement.on_each_device(on_device)((local, heir), held)

    def _add_stints(
        self, sent: Broadcast, own_sum: PyTree, held: LocalState, wave: RaggedWave
    ) -> tuple[Contribution, LocalState]:
        fresh = self.aggregation.training.restart(sent, first_row(held.aux_sum))
        finish = functools.partial(self.aggregation.contribution, sent)

        def add_stint(number: Array, carried: PyTree) -> tuple[Contribution, LocalState]:
            (total, chunk), stint = carried, jax.tree.map(lambda x: x[number], wave.stints)
            clients = Cohort(None, None, client_ids=stint.client_ids, weights=stint.weights)

            def step(index: Array, chunk: LocalState) -> LocalState:
                one = functools.partial(self._step, sent, wave, index)
                return side_by_side(one, chunk, clients, wave.buffers, wave.steps.mask[index])

            chunk = _where(stint.begins, as_row(fresh), chunk)
            chunk = jax.lax.fori_loop(stint.first, stint.stop, step, chunk)
            # A client with no steps adds nothing, and so must one who has yet to finish.
            finished = chunk._replace(steps=jnp.where(stint.ends, chunk.steps, 0))
            each = side_by_side(finish, finished, clients)
            total = Contribution(
                update=optax.tree.add(total.update, sum_rows(each.update)),
                tally=optax.tree.add(total.tally, sum_rows(each.tally)),
                records=jax.tree.map(lambda x, y: x.at[number].set(y), total.records, each.records),
            )
            return total, chunk

        records = self.aggregation.blank_records(sent, fresh, wave.stints.client_ids.shape)
        before = Contribution(own_sum, Tally.zero(fresh.aux_sum), records)
        return jax.lax.fori_loop(0, jnp.count_nonzero(wave.stints.stop), add_stint, (before, held))

    def _step(
        self,
        sent: Broadcast,
        wave: RaggedWave,
        index: Array,
        local: LocalState,
        client: Cohort,
        buffers: PyTree,
        is_real: Array,
    ) -> LocalState:
        def with_batch(function: PyTree) -> PyTree:
            def branch(shape: int) -> PyTree:
                return function(wave.batch(buffers, index, shape))

            branches = [functools.partial(branch, shape) for shape in range(len(wave.shapes))]
            return _switch(wave.steps.shape[index], branches)

        stepped = self.aggregation.training.step(local, sent, client, with_batch)
        return stepped if wave.width == 1 else _where(is_real, stepped, local)


def _switch(index: Array, branches: Sequence[Callable[[], PyTree]]) -> PyTree:
    """`lax.switch`, but a lone branch stays a branch.

    Else XLA would fuse it with what follows, and round it otherwise than in a longer menu.
    """
    if len(branches) > 1:
        return jax.lax.switch(index, branches)
    only = jax.jit(branches[0])  # Traced once.
    return jax.lax.switch(index, [only, lambda: optax.tree.zeros_like(jax.eval_shape(only))])


def _where(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, other)
