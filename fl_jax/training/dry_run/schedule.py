"""Plans a run's rounds without taking them, to find how well they would fill its devices."""

import collections
import math
import time
from typing import Any, NamedTuple

import jax

from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.data.waves.shapes import ShapeLadder
from fl_jax.data.waves.usage import Usage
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

    def operations(self, ladder: ShapeLadder) -> float:
        """Of one lane."""
        return self.shape.rows * ladder.row_operations(self.shape.positions, self.shape.labels)


class Forecast(NamedTuple):
    """Of an average round.

    Attributes:
      figures: For the user.
      turns: How many of each kind it has for one replica, the time that devices wait included.
      host_seconds: What this machine takes to plan it.
    """

    figures: dict[str, Any]
    turns: dict[Turn, float]
    clients: float
    host_seconds: float
    ladder: ShapeLadder


def forecast(setup: Experiment, rounds: range, devices_planned: int | None) -> Forecast:
    """Figures of the very schedule that the run would follow, from the corpus's index alone."""
    is_planned, placement = devices_planned is not None, setup.placement
    cohorts = setup.feed.cohorts_for(devices_planned) if is_planned else setup.cohorts
    devices, ladder = devices_planned or placement.size, cohorts.ladder
    replicas = devices // ladder.devices
    turns, each_round = collections.Counter[Turn](), []
    clients, utterances, host_seconds = 0, 0, 0.0
    for number in rounds[: min(_MOST_ROUNDS, math.ceil(_MOST_CLIENTS / setup.config.cohort_size))]:
        counts, own = WaveCounts(), setup.feed.clients(number, of_all_processes=is_planned)
        start = time.perf_counter()
        for layout in cohorts.plans(own, number, counts):
            for shape, count in layout.computed().items():
                turn = Turn(layout.jobs.kind, shape)
                turns[turn] += count // turn.lanes
        host_seconds += time.perf_counter() - start
        clients += len(own) * (1 if is_planned else jax.process_count())
        utterances += counts.utterances
        counts = counts if is_planned else of_all_processes(counts, placement)
        each_round.append(
            counts.usage(replicas, ladder.model.front_end.frames_per_second)._asdict()
        )
        if max(placement.gather(utterances)) > _MOST_UTTERANCES:
            break
    usage, planned = Usage.summed(each_round), len(each_round)
    # What the work would be, had every chunk been full.
    own_full = sum(n * x.lanes * ladder.cost(x.shape) / x.kind.width for x, n in turns.items())
    full, held = own_full if is_planned else sum(placement.gather(own_full)), usage.device_time
    figures: dict[str, Any] = {
        "devices_planned": devices,
        "devices_per_client": ladder.devices,
        "rounds_planned": planned,
        **usage.shares(),
        "shapes": len({turn.shape for turn in turns}),
        "operations_per_round": usage.operations / planned,
        "advice": _advice(setup, devices, usage.device_work / full, full / held) if held else [],
    }
    figures["wasted_share"] = figures["wasted_share"] or 0.0
    share = held / replicas / (own_full or 1) / planned
    for_a_device = {turn: share * count for turn, count in turns.items()}
    return Forecast(figures, for_a_device, clients / planned, host_seconds / planned, ladder)


def _advice(setup: Experiment, devices: int, filled: float, unhindered: float) -> list[str]:
    """`filled` is the share of chunks' places in use; `unhindered`, of time not spent waiting."""
    if filled * unhindered >= _BUSY_ENOUGH:
        return []
    config, advice = setup.config, []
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
    if advice and config.client.batch_size > 1:
        advice.append("Or let devices share each client's batches: raise speed.devices_per_client.")
    if filled < (_FULL_ENOUGH if setup.placement.performance.wide_chunks else _BUSY_ENOUGH**0.5):
        advice.append(
            f"{1 - filled:.0%} of the places in chunks are empty, since only batches of one shape "
            "are computed side by side. Lower speed.clients_per_chunk or speed.shapes, or raise "
            "cohort_size."
        )
    if advice and config.privacy.noisy:
        advice.append("Another cohort_size also changes ε or the noise.")
    return advice
