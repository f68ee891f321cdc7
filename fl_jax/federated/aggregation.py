"""Sums the clipped updates of a cohort: over devices, over chunks, and side by side in a chunk."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.federated.client import LocalState, LocalTraining
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.placement import default_chunk_width, on_each_device, side_by_side
from fl_jax.privacy.clipping import Clipping, Enforced, enforce
from fl_jax.trees.norms import widen


class Tally(NamedTuple):
    """Sums over clients, from which a round's metrics come."""

    clients: Array
    non_finite: Array
    clipped: Array
    steps: Array
    loss: Array
    update_norm: Array
    aux: PyTree


class Added(NamedTuple):
    """Each device's sum of updates and its tally, and what was observed of each client."""

    sums: PyTree
    tally: Tally | None
    records: PyTree


@dataclasses.dataclass(frozen=True)
class Aggregation:
    """Adds clients to a running sum of updates.

    Each device keeps its own sum, as one row of a [devices, ...] array, so that adding clients
    needs no communication. Summing those rows is the round's one all-reduce.

    Attributes:
      observe: (a client's last state, its update, that clipped) -> what to record of the client.
    """

    training: LocalTraining
    clipping: Clipping | None
    mesh: Mesh
    clients_per_chunk: int | None
    observe: Callable[[LocalState, PyTree, Enforced], PyTree] | None = None

    def zeros(self, params: PyTree) -> PyTree:
        zeros = on_each_device(lambda p: _as_row(optax.tree.zeros_like(widen(p))), self.mesh)
        return zeros(self.training.trained(params))

    def add(self, sums: PyTree, params: PyTree, cohort: Cohort, key: PRNGKeyArray) -> Added:
        """Trains the cohort's clients and adds their updates. Memory follows the chunk."""

        def on_device(shared: PyTree, own_sum: PyTree, cohort: Cohort) -> PyTree:
            total, tally, records = self._add_chunks(_first(own_sum), cohort, *shared)
            return Added(_as_row(total), _as_row(tally), records)

        return on_each_device(on_device, self.mesh)((params, key), sums, self._dealt(cohort))

    def start(self, params: PyTree, cohort: Cohort, key: PRNGKeyArray) -> LocalState:
        """Fresh states for clients whose steps span several waves."""

        def on_device(shared: PyTree, cohort: Cohort) -> LocalState:
            params, key = shared
            return side_by_side(lambda client: self.training.start(params, client, key), cohort)

        return on_each_device(on_device, self.mesh)((params, key), self._dealt(cohort))

    def advance(
        self, states: LocalState, params: PyTree, cohort: Cohort, key: PRNGKeyArray
    ) -> LocalState:
        """Takes the started clients through one more wave of steps."""

        def on_device(shared: PyTree, states: LocalState, cohort: Cohort) -> LocalState:
            params, key = shared
            return side_by_side(
                lambda local, client: self.training.train(local, params, client, key),
                states,
                cohort,
            )

        return on_each_device(on_device, self.mesh)((params, key), states, self._dealt(cohort))

    def collect(self, sums: PyTree, params: PyTree, states: LocalState, cohort: Cohort) -> Added:
        """Adds the updates of the started clients, whose last wave was `cohort`."""

        def on_device(params: PyTree, own_sum: PyTree, *clients: PyTree) -> PyTree:
            *parts, records = side_by_side(functools.partial(self._contribution, params), *clients)
            update, tally = sum_rows(parts)
            return Added(_as_row(optax.tree.add(_first(own_sum), update)), _as_row(tally), records)

        weights = self._dealt(cohort).weights
        return on_each_device(on_device, self.mesh)(params, sums, states, weights)

    def chunk_width(self, params: PyTree, cohort: Cohort, key: PRNGKeyArray) -> int:
        """How many clients a device trains at once, given its share of a cohort."""
        clients = len(cohort.step_mask)
        if self.clients_per_chunk:
            return min(self.clients_per_chunk, clients)
        widest = default_chunk_width(
            self.mesh, lambda: self.training.working_bytes(params, _first(cohort), key)
        )
        chunks = -(-clients // widest)
        return -(-clients // chunks)

    def _add_chunks(
        self, total: PyTree, cohort: Cohort, params: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Tally, PyTree]:
        clients = len(cohort.step_mask)
        width = self.chunk_width(params, cohort, key)
        # Longest first: clients of like length share a chunk, and the padding is never reached.
        steps = cohort.step_mask.sum(axis=1)
        order = jnp.pad(jnp.argsort(-steps), (0, -clients % width), constant_values=clients)
        chunks = order.reshape(-1, width)

        def one_client(index: Array) -> tuple[PyTree, Tally, PyTree]:
            client = jax.tree.map(lambda x: x.at[index].get(mode="clip"), cohort)
            client = dataclasses.replace(client, step_mask=client.step_mask & (index < clients))
            local = self.training.train(start, params, client, key)
            return self._contribution(params, local, client.weights)

        def add_chunk(i: Array, carry: PyTree) -> PyTree:
            *parts, found = side_by_side(one_client, chunks[i])
            *sums, records = carry
            records = jax.tree.map(lambda x, y: x.at[chunks[i]].set(y, mode="drop"), records, found)
            return *optax.tree.add(sums, sum_rows(parts)), records

        start = self.training.start(params, _first(cohort), key)
        no_count, no_sum = jnp.int32(0), jnp.float32(0)
        nothing = Tally(no_count, no_count, no_count, no_count, no_sum, no_sum, start.aux_sum)
        real_chunks = -(-jnp.count_nonzero(steps) // width)
        record = self.observe and jax.eval_shape(self._contribution, params, start, 1.0)[2]
        records = jax.tree.map(lambda x: jnp.zeros((clients, *x.shape), x.dtype), record)
        return jax.lax.fori_loop(0, real_chunks, add_chunk, (total, nothing, records))

    def _contribution(
        self, params: PyTree, local: LocalState, weight: Array
    ) -> tuple[PyTree, Tally, PyTree]:
        """One client's term of the sum, of norm at most the sensitivity, its tally and record."""
        update = self.training.update(params, local)
        bounded, usable, length = enforced = enforce(self.clipping, update)
        real, size = local.steps > 0, length.astype("float32")
        counted = real & usable
        bound = jnp.inf if self.clipping is None else self.clipping.sensitivity
        sums = (local.steps, local.loss_sum, size, local.aux_sum)
        tally = Tally(
            *(flag.astype("int32") for flag in (real, real & ~usable, counted & (size > bound))),
            *jax.tree.map(lambda x: jnp.where(counted, x, 0), sums),
        )
        weight = jnp.where(real, weight, 0)
        term = jax.tree.map(lambda x, like: (weight * x).astype(like.dtype), bounded, update)
        return term, tally, self.observe and self.observe(local, update, enforced)

    def _dealt(self, cohort: Cohort) -> Cohort:
        return cohort.completed().padded(self.mesh.size)


def idle_steps(step_mask: np.ndarray, devices: int, width: int) -> int:
    """The masked steps that are computed all the same, because a longer client shares the chunk."""
    longest_first = -np.sort(-step_mask.sum(axis=1).reshape(devices, -1))
    return int(width * longest_first[:, ::width].sum() - longest_first.sum())


def sum_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), tree)


def _first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], tree)


def _as_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], tree)
