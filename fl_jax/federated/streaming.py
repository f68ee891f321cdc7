"""Feeds a cohort to the devices one wave at a time."""

import collections
import dataclasses
from collections.abc import Iterable

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.federated.aggregation import Added, Aggregation
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.placement import jit_on, joined_rows, own_copy, own_part

_WAVES_IN_FLIGHT = 3


class WaveSummer:
    """`Aggregation` over a stream of waves, compiled once for each shape of wave.

    Waves run on this process's own devices, so processes need not agree on their number or shapes.
    """

    def __init__(self, aggregation: Aggregation) -> None:
        self._mesh, mesh = aggregation.mesh, own_part(aggregation.mesh)
        aggregation = dataclasses.replace(aggregation, mesh=mesh)
        self._zeros = jit_on(mesh, aggregation.zeros)
        self._add = jit_on(mesh, aggregation.add, donate_argnums=0)
        self._start = jit_on(mesh, aggregation.start)
        self._advance = jit_on(mesh, aggregation.advance, donate_argnums=0)
        self._collect = jit_on(mesh, aggregation.collect, donate_argnums=0)
        self._add_tallies = jit_on(mesh, optax.tree.add)

    def __call__(self, params: PyTree, waves: Iterable[Cohort], key: PRNGKeyArray) -> Added:
        """The tally is None if there was no wave. Records come as (client_ids, records) by wave."""
        params, key = own_copy((params, key), self._mesh)
        sums, total, started, position = self._zeros(params), None, None, 0
        in_flight: collections.deque[jax.Array] = collections.deque()
        records = []
        for wave in waves:
            continues, clients = wave.continues, len(wave.step_mask)
            ids = position + np.arange(clients) if wave.client_ids is None else wave.client_ids
            wave = dataclasses.replace(wave, client_ids=ids, continues=False)
            if started is None and not continues:
                sums, tally, found = self._add(sums, params, wave, key)
            else:
                if started is None:
                    started, started_ids = self._start(params, wave, key), np.asarray(ids)
                elif not np.array_equal(ids, started_ids):
                    raise ValueError(
                        "a wave that continues must be followed by the same client_ids"
                    )
                # The states are donated, so the wait for room has to come first.
                started = self._advance(jax.block_until_ready(started), params, wave, key)
                if continues:
                    continue
                (sums, tally, found), started = self._collect(sums, params, started, wave), None
            position += clients
            if found is not None:
                records.append((ids, found))
            total = tally if total is None else self._add_tallies(total, tally)
            # Dispatch runs ahead of the devices; unchecked, every wave would sit in their memory.
            in_flight.append(tally.clients)
            if len(in_flight) > _WAVES_IN_FLIGHT:
                in_flight.popleft().block_until_ready()
        if started is not None:
            raise ValueError("the last wave of a round cannot have continues=True")
        if total is None and self._mesh.is_multi_process:
            raise ValueError("each process needs at least one wave, if only of padding")
        if self._mesh.local_devices[0].platform == "cpu":
            # XLA aborts when one CPU device waits 40 s for another in the all-reduce that follows.
            jax.block_until_ready(sums)
        sums, total = joined_rows((sums, total), self._mesh)
        return Added(sums, total, records)
