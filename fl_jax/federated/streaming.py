"""Feeds a cohort to the devices one wave at a time."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from fl_jax.federated.aggregation import Aggregation, Broadcast, Contribution
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import Tally

_WAVES_IN_FLIGHT = 3


class SummedWaves(NamedTuple):
    """Each device's sum and tally, which is None without waves; each wave's ids and records."""

    sums: PyTree
    tally: Tally | None
    records: list[tuple[Any, PyTree]]


class WaveSummer:
    """`Aggregation` over a stream of waves, compiled once for each shape of wave.

    Waves run on this process's own devices, so processes need not agree on their number or shapes.
    """

    def __init__(self, aggregation: Aggregation) -> None:
        self._placement, local = aggregation.placement, aggregation.placement.local
        aggregation = dataclasses.replace(aggregation, placement=local)
        self._zeros = local.jit(aggregation.zeros)
        self._add = local.jit(aggregation.add, donate_argnums=0)
        self._start = local.jit(aggregation.start)
        self._advance = local.jit(aggregation.advance, donate_argnums=0)
        self._collect = local.jit(aggregation.collect, donate_argnums=0)
        self._add_tallies = local.jit(optax.tree.add)

    def __call__(self, sent: Broadcast, waves: Iterable[Cohort]) -> SummedWaves:
        sent = self._placement.local_copy(sent)
        sums, tally, records = self._zeros(sent.params), None, []
        in_flight: collections.deque[jax.Array] = collections.deque()
        remaining = _with_ids(waves)
        for wave in remaining:
            if wave.continues:
                added = self._add_linked(sums, sent, wave, remaining)
            else:
                added = self._add(sums, sent, wave)
            sums = added.update
            tally = added.tally if tally is None else self._add_tallies(tally, added.tally)
            if added.records is not None:
                records.append((wave.client_ids, added.records))
            # Dispatch runs ahead of the devices; unchecked, every wave would sit in their memory.
            in_flight.append(added.tally.clients)
            if len(in_flight) > _WAVES_IN_FLIGHT:
                in_flight.popleft().block_until_ready()
        if tally is None and self._placement.is_multi_process:
            raise ValueError("each process needs at least one wave, if only of padding")
        if self._placement.is_cpu:
            # XLA aborts when one CPU device waits 40 s for another in the all-reduce that follows.
            jax.block_until_ready(sums)
        sums, tally = self._placement.joined_rows((sums, tally))
        return SummedWaves(sums, tally, records)

    def _add_linked(
        self, sums: PyTree, sent: Broadcast, first: Cohort, remaining: Iterator[Cohort]
    ) -> Contribution:
        """Adds clients whose steps go on from `first` into the next of the `remaining` waves."""
        ids, wave = np.asarray(first.client_ids), first
        states = self._start(sent, _unlinked(first))
        while True:
            # The states are donated, so the wait for room has to come first.
            states = self._advance(jax.block_until_ready(states), sent, _unlinked(wave))
            if not wave.continues:
                return self._collect(sums, sent, states, wave)
            if (following := next(remaining, None)) is None:
                raise ValueError("the last wave of a round cannot have continues=True")
            if not np.array_equal(following.client_ids, ids):
                raise ValueError("a wave that continues must be followed by the same client_ids")
            wave = following


def _with_ids(waves: Iterable[Cohort]) -> Iterator[Cohort]:
    """Clients without ids are numbered by their position in the whole cohort."""
    position = 0
    for wave in waves:
        clients = len(wave.step_mask)
        if wave.client_ids is None:
            wave = dataclasses.replace(wave, client_ids=position + np.arange(clients))
        yield wave
        if not wave.continues:
            position += clients


def _unlinked(wave: Cohort) -> Cohort:
    """`continues` is static, and would double the compilations."""
    return dataclasses.replace(wave, continues=False)
