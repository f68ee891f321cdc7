"""Plans a run's rounds without taking them, to find how well they would fill its devices."""

import collections
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from fl_jax.data.cohorts import SpeechCohorts, WaveCounts
from fl_jax.execution.timetable import AnyPlan, WavePlan
from fl_jax.speech.batch import Shape
from fl_jax.training.experiment import Experiment
from fl_jax.training.rounds import of_all_processes

# Planning stops after the round that reaches one of these, which takes some seconds.
_MOST_ROUNDS, _MOST_CLIENTS, _MOST_UTTERANCES = 200, 20_000, 10**6
_BUSY_ENOUGH = 0.85


class Chunk(NamedTuple):
    """How many clients take a step side by side, and its shape."""

    width: int
    shape: Shape


class Foresight(NamedTuple):
    """Of an average round.

    Attributes:
      figures: For the user.
      time: How long its waves hold the devices, in the unit of a shape's cost.
      typical: The step that takes most of that time.
    """

    figures: dict[str, Any]
    time: float
    clients: float
    typical: Chunk | None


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
    shapes: collections.Counter[Chunk] = dataclasses.field(default_factory=collections.Counter)


def foresee(setup: Experiment, rounds: range, devices_planned: int | None) -> Foresight:
    """Figures of the very schedule that the run would follow, from the corpus's index alone."""
    is_planned = devices_planned is not None
    cohorts = setup.cohorts_for(devices_planned) if is_planned else setup.cohorts
    devices, totals = devices_planned or setup.placement.size, _Totals()
    for number in rounds[: min(_MOST_ROUNDS, math.ceil(_MOST_CLIENTS / setup.config.cohort_size))]:
        counts, clients = WaveCounts(), setup.clients(number, of_all_processes=is_planned)
        for plan in cohorts.plans(clients, number, counts):
            _add(totals, plan, cohorts)
        totals.rounds += 1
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
        "shapes": len({chunk.shape for chunk in totals.shapes}),
        "operations_per_round": operations / totals.rounds,
        "advice": _advice(setup, devices, work / chunk_work, chunk_work / held) if held else [],
    }
    times = {
        c: count * cohorts.ladder.cost(c.shape) / c.width for c, count in totals.shapes.items()
    }
    typical = max(times, key=times.__getitem__, default=None)
    return Foresight(figures, totals.time / totals.rounds, totals.clients / totals.rounds, typical)


def _add(totals: _Totals, plan: AnyPlan, cohorts: SpeechCohorts) -> None:
    utterances = [index for batch in plan.contents() for index in batch.utterances]
    samples, computed = cohorts.planner.utterances.samples[utterances], plan.computed()
    totals.utterances += len(utterances)
    totals.frames += int(cohorts.ladder.model.front_end.frame_count(samples).sum())
    width = plan.buckets.width if isinstance(plan, WavePlan) else 1
    totals.shapes.update(Chunk(width, shape) for shape in computed)
    totals.chunk_work += sum(map(cohorts.ladder.cost, computed)) / width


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
    if filled < math.sqrt(_BUSY_ENOUGH):
        advice.append(
            f"{1 - filled:.0%} of the places in chunks are empty, since only clients of one shape "
            "train side by side. Lower speed.clients_per_chunk or speed.shapes, or raise "
            "cohort_size. A small model on an accelerator loses little by it."
        )
    if advice and config.privacy.noisy:
        advice.append("Another cohort_size also changes ε or the noise.")
    return advice
