"""Plans a run's rounds without taking them, to find how well they would fill its devices."""

import collections
import dataclasses
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from fl_jax.data.waves.cohorts import SpeechCohorts, WaveCounts
from fl_jax.execution.timetable import AnyPlan
from fl_jax.execution.turns import ChunkKind
from fl_jax.speech.batch import Shape
from fl_jax.training.experiment import Experiment
from fl_jax.training.rounds import of_all_processes

# Planning stops after the round that reaches one of these, which takes some seconds.
_MOST_ROUNDS, _MOST_CLIENTS, _MOST_UTTERANCES = 200, 20_000, 10**6
_BUSY_ENOUGH = 0.85
# An accelerator would lose more by the launches of narrower chunks than by some empty places.
_FULL_ENOUGH = 0.6


class Turn(NamedTuple):
    """Batches of one shape that a device computes side by side, for that kind of chunk."""

    kind: ChunkKind
    shape: Shape

    @property
    def lanes(self) -> int:
        return self.kind.lanes_for(self.shape)


class Foresight(NamedTuple):
    """Of an average round.

    Attributes:
      figures: For the user.
      turns: How many of each kind it has for one device, the time that devices wait included.
      host_seconds: What this machine takes to plan it.
    """

    figures: dict[str, Any]
    turns: dict[Turn, float]
    clients: float
    host_seconds: float


@dataclasses.dataclass
class _Totals:
    """Over the planned rounds. `chunk_work` is `work`, had every chunk been full."""

    rounds: int = 0
    utterances: int = 0
    frames: int = 0
    computed_frames: int = 0
    operations: float = 0.0
    useful_operations: float = 0.0
    work: float = 0.0
    chunk_work: float = 0.0
    time: float = 0.0
    clients: int = 0
    host_seconds: float = 0.0
    turns: collections.Counter[Turn] = dataclasses.field(default_factory=collections.Counter)


def foresee(setup: Experiment, rounds: range, devices_planned: int | None) -> Foresight:
    """Figures of the very schedule that the run would follow, from the corpus's index alone."""
    is_planned = devices_planned is not None
    cohorts = setup.feed.cohorts_for(devices_planned) if is_planned else setup.cohorts
    devices, totals = devices_planned or setup.placement.size, _Totals()
    for number in rounds[: min(_MOST_ROUNDS, math.ceil(_MOST_CLIENTS / setup.config.cohort_size))]:
        counts, clients = WaveCounts(), setup.feed.clients(number, of_all_processes=is_planned)
        start = time.perf_counter()
        for plan in cohorts.plans(clients, number, counts):
            _add(totals, plan, cohorts)
        totals.host_seconds += time.perf_counter() - start
        totals.rounds += 1
        totals.utterances += counts.utterances
        totals.frames += counts.frames
        totals.clients += len(clients) * (1 if is_planned else jax.process_count())
        totals.computed_frames += counts.computed_frames
        totals.operations += counts.operations
        totals.useful_operations += counts.useful_operations
        totals.work += counts.work
        totals.time += (counts if is_planned else of_all_processes(counts, setup.placement)).time
        if max(setup.placement.gather(totals.utterances)) > _MOST_UTTERANCES:
            break
    own = [totals.work, totals.chunk_work, totals.frames, totals.computed_frames]
    own += [totals.operations, totals.useful_operations]
    sums = own if is_planned else np.sum(setup.placement.gather(own), axis=0).tolist()
    work, chunk_work, frames, computed_frames, operations, useful_operations = sums
    held = devices * totals.time
    figures = {
        "devices_planned": devices,
        "rounds_planned": totals.rounds,
        "device_busy": work / held if held else None,
        "padding_share": 1 - frames / computed_frames if computed_frames else 0.0,
        "wasted_share": 1 - useful_operations / operations if operations else 0.0,
        "shapes": len({turn.shape for turn in totals.turns}),
        "operations_per_round": operations / totals.rounds,
        "advice": _advice(setup, devices, work / chunk_work, chunk_work / held) if held else [],
    }
    share = totals.time / (totals.chunk_work or 1) / totals.rounds
    turns = {turn: share * count for turn, count in totals.turns.items()}
    per_round = (totals.clients / totals.rounds, totals.host_seconds / totals.rounds)
    return Foresight(figures, turns, *per_round)


def _add(totals: _Totals, plan: AnyPlan, cohorts: SpeechCohorts) -> None:
    for shape, count in plan.computed().items():
        turn = Turn(plan.jobs.kind, shape)
        totals.turns[turn] += count // turn.lanes
        totals.chunk_work += count * cohorts.ladder.cost(shape) / turn.kind.width


def _advice(setup: Experiment, devices: int, filled: float, unhindered: float) -> list[str]:
    """`filled` is the share of chunks' places in use; `unhindered`, of time not spent waiting."""
    config = setup.config
    advice: list[str] = []
    if filled * unhindered >= _BUSY_ENOUGH:
        return advice
    fewer = f"devices={max(math.ceil(unhindered * devices - 0.01), 1)}"
    larger = 2 * devices * math.ceil(config.cohort_size / devices)
    if unhindered <= filled and config.mode != "central" and setup.plan.population < devices:
        advice.append(f"There are too few clients for {devices} devices. Run on {fewer}.")
    elif config.cohort_size < devices and unhindered <= filled:
        advice.append(
            f"A cohort of {config.cohort_size} is too small for {devices} devices. "
            f"Raise cohort_size to {devices} or a multiple of it, or run on {fewer}."
        )
    elif unhindered <= filled:
        remedies = [f"raise cohort_size, towards {larger}"]
        if config.client.epochs:
            remedies.append("give every client the same client.steps")
            remedies.append("cap the largest with partition.most_utterances")
        advice.append(
            f"The cohort is too small or uneven for {devices} devices: they wait for one another "
            f"{1 - unhindered:.0%} of the time. To help, {', or '.join(remedies)}. "
            f"With {fewer} it would take little longer."
        )
    if filled < (_FULL_ENOUGH if setup.placement.performance.wide_chunks else _BUSY_ENOUGH**0.5):
        advice.append(
            f"{1 - filled:.0%} of the places in chunks are empty, since only batches of one shape "
            "are computed side by side. Lower speed.clients_per_chunk or speed.shapes, or raise "
            "cohort_size."
        )
    if advice and config.privacy.noisy:
        advice.append("Another cohort_size also changes ε or the noise.")
    return advice
