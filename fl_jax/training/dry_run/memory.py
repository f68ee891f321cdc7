"""What a run needs of each device's memory, by the compiler's own figures."""

import dataclasses
import functools
import math
from collections.abc import Callable

from fl_jax.config.parts.feeding import divisors
from fl_jax.execution.placement import IN_A_HOST
from fl_jax.models.speech_model import trained_count
from fl_jax.progress import working_on
from fl_jax.training.dry_run.absent_gpus import AbsentH100s
from fl_jax.training.dry_run.compiled_round import CompiledRound
from fl_jax.training.dry_run.schedule import Turn
from fl_jax.training.experiment import Experiment

# A client who shares lanes has its weights, their gradient and their next values, in float32.
_COPIES_IN_CHUNK, _BYTES_PER_WEIGHT = 3, 4


def compiler(setup: Experiment, timed: Turn | None = None) -> Callable[[Turn], CompiledRound]:
    state = setup.states.shapes()._replace(clients=None)

    @functools.cache
    @working_on("compiling a round")
    def compiled(turn: Turn) -> CompiledRound:
        batch = setup.cohorts.ladder.arrays(turn.shape)
        return CompiledRound(setup.algorithm, state, batch, turn.lanes, for_timing=turn == timed)

    return compiled


def least_devices_per_client(setup: Experiment, memory: int, room: int) -> int | None:
    """The least with which a device needs at most `room`. It needs `memory` as it is now."""
    config, placement = setup.config, setup.placement
    present = placement.devices_per_client
    for count in divisors(placement.local.size if placement.is_present else IN_A_HOST):
        # Twice the devices save at most half of the memory, and half of them at most double it.
        most, fewest = (memory * bound(present / count, 1) for bound in (max, min))
        if fewest > room:
            continue
        if most <= room:
            return count
        speed = dataclasses.replace(config.speed, devices_per_client=count)
        devices = placement
        if not placement.is_present:
            devices = AbsentH100s.in_one_host(math.lcm(count, placement.size))
        other = dataclasses.replace(config, speed=speed)
        trial = Experiment.of(other, setup.folder, placement=devices, is_trial=True)
        if memory_bytes(trial, compiler(trial)) <= room:
            return count
    return None


def memory_bytes(setup: Experiment, compiled: Callable[[Turn], CompiledRound]) -> int:
    """On a device: the dearest turn's, the speech, and the clients who share that turn's lanes."""
    cohorts = setup.cohorts
    turns = (Turn(own.kind, shape) for own in cohorts.buckets.values() for shape in own.shapes)
    turn = max(turns, key=lambda x: (x.lanes * cohorts.ladder.size(x.shape), x.shape.labels))
    sharing = turn.kind.width if turn.kind.lanes else 0
    weights = sharing * _COPIES_IN_CHUNK * _BYTES_PER_WEIGHT * trained_count(setup.model)
    return compiled(turn).peak_bytes() + cohorts.bytes_on_device + weights
