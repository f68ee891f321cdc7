"""Feeds a cohort to the devices one wave at a time."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from fl_jax.federated.aggregation import Aggregation, Contribution
from fl_jax.federated.client import Broadcast, LocalState
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.metrics import Tally
from fl_jax.federated.ragged import RaggedWave, SharedWave, Wave
from fl_jax.federated.ragged_aggregation import RaggedAggregation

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
        self._ragged = _RaggedRunner(RaggedAggregation(aggregation))

    def __call__(self, sent: Broadcast, waves: Iterable[Wave]) -> SummedWaves:
        sent = self._placement.local_copy(sent)
        sums, tally, records = self._zeros(sent.params), None, []
        in_flight: collections.deque[jax.Array] = collections.deque()
        remaining, progress = _with_ids(waves), _InProgress()
        for wave in remaining:
            if isinstance(wave, SharedWave):
                self._ragged.train_together(progress, sent, wave)
                continue
            if isinstance(wave, RaggedWave):
                ids, added = wave.stints.client_ids, self._ragged.add(progress, sums, sent, wave)
            elif wave.continues:
                ids, added = wave.client_ids, self._add_linked(sums, sent, wave, remaining)
            else:
                ids, added = wave.client_ids, self._add(sums, sent, wave)
            sums = added.update
            tally = added.tally if tally is None else self._add_tallies(tally, added.tally)
            if added.records is not None:
                records.append((ids, added.records))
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
        self, sums: PyTree, sent: Broadcast, first: Cohort, remaining: Iterator[Wave]
    ) -> Contribution:
        """Adds clients whose steps go on from `first` into the next of the `remaining` waves."""
        ids, wave = np.asarray(first.client_ids), first
        states = self._start(sent, _unlinked(first))
        while True:
            # The states are donated, so the wait for room has to come first.
            states = self._advance(jax.block_until_ready(states), sent, _unlinked(wave))
            if not wave.continues:
                return self._collect(sums, sent, states, wave)
            if not isinstance(following := next(remaining, None), Cohort):
                raise ValueError("the last wave of a round cannot have continues=True")
            if not np.array_equal(following.client_ids, ids):
                raise ValueError("a wave that continues must be followed by the same client_ids")
            wave = following


@dataclasses.dataclass
class _InProgress:
    """The clients whom a round's ragged waves have begun: on each device, and on all together."""

    held: LocalState | None = None
    together: LocalState | None = None


class _RaggedRunner:
    def __init__(self, aggregation: RaggedAggregation) -> None:
        jit = aggregation.aggregation.placement.jit
        self._nobody, self._start_together = (
            jit(aggregation.nobody),
            jit(aggregation.start_together),
        )
        self._add = jit(aggregation.add, donate_argnums=(0, 1))
        self._train_together = jit(aggregation.train_together, donate_argnums=0)
        self._hand_over = jit(aggregation.hand_over, donate_argnums=0)

    def add(
        self, progress: _InProgress, sums: PyTree, sent: Broadcast, wave: RaggedWave
    ) -> Contribution:
        # A timetable finishes the chunks of one width before it begins those of another.
        if progress.held is None or progress.held.steps.shape[1] != wave.width:
            progress.held = self._nobody(sent, wave)
        added, progress.held = self._add(sums, progress.held, sent, wave)
        return added

    def train_together(self, progress: _InProgress, sent: Broadcast, wave: SharedWave) -> None:
        if progress.together is None:
            # Gradients are exchanged from here on, and a CPU device aborts if it waits for long.
            jax.block_until_ready(progress.held)
            progress.together = self._start_together(sent, wave.client)
        before = jax.block_until_ready(progress.together)
        progress.together = self._train_together(before, sent, wave.client)
        if wave.heir is not None:
            fits = progress.held is not None and progress.held.steps.shape[1] == 1
            held = progress.held if fits else None
            progress.held = self._hand_over(held, progress.together, np.int32(wave.heir))
            progress.together = None


def _with_ids(waves: Iterable[Wave]) -> Iterator[Wave]:
    """Clients without ids are numbered by their position in the whole cohort."""
    position = 0
    for wave in waves:
        if not isinstance(wave, Cohort):
            yield wave
            continue
        clients = len(wave.step_mask)
        if wave.client_ids is None:
            wave = dataclasses.replace(wave, client_ids=position + np.arange(clients))
        yield wave
        if not wave.continues:
            position += clients


def _unlinked(wave: Cohort) -> Cohort:
    """`continues` is static, and would double the compilations."""
    return dataclasses.replace(wave, continues=False)
