"""What an experiment would cost and guarantee, found without training or writing anything."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.filesize import decimal

from fl_jax.config.settings import Config
from fl_jax.data.waves.shapes import ShapeLadder
from fl_jax.errors import UsageError
from fl_jax.execution.placement import SHARE_OF_LIMIT
from fl_jax.federated.server import ServerState
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.progress import working_on
from fl_jax.runs import resuming as run_settings
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.folder import RunFolder
from fl_jax.training import hosts
from fl_jax.training.dry_run.absent_gpus import (
    AbsentH100s,
    as_if_cudnn_were_installed,
)
from fl_jax.training.dry_run.compiled_round import Times
from fl_jax.training.dry_run.memory import compiler, least_devices_per_client, memory_bytes
from fl_jax.training.dry_run.schedule import Forecast, Turn, forecast
from fl_jax.training.experiment import Experiment
from fl_jax.training.failures import ways_to_save_memory
from fl_jax.training.preflight import check_assumptions, checked_ledger, noise_against_signal
from fl_jax.trees.layers import byte_count

# A longer step is not tried: its time is in its matrix products, which are counted instead.
_LONGEST_TRIAL_SECONDS = 1.0
# Writing a wave takes about as long again as planning it, once its speech has been read.
_PREPARING_OVER_PLANNING = 2


@working_on("dry run")
def dry_run(
    experiment: str | Path,
    overrides: Sequence[str] = (),
    devices_planned: int | None = None,
    *,
    for_h100: bool = False,
) -> dict[str, Any]:
    config = run_settings.load_experiment(experiment, overrides)
    if devices_planned and devices_planned % (together := config.speed.devices_per_client or 1):
        raise UsageError(f"speed.devices_per_client={together} must divide --devices-planned.")
    if for_h100:
        count = devices_planned or config.devices or config.speed.devices_per_client or 1
        with as_if_cudnn_were_installed():
            return _costs(config, AbsentH100s.in_one_host(count), count)
    hosts.join(config)
    return _costs(config, None, devices_planned)


def _costs(
    config: Config, absent: AbsentH100s | None, devices_planned: int | None
) -> dict[str, Any]:
    folder = RunFolder(str(config.out))
    setup = Experiment.of(
        run_settings.continued(folder, config), folder, placement=absent, is_trial=True
    )
    resumed = max(saved_rounds(folder.checkpoints), default=0)
    ledger = checked_ledger(setup, resumed)
    check_assumptions(setup)
    expected = forecast(setup, range(resumed, config.rounds) or range(resumed), devices_planned)
    schedule, state = expected.figures, setup.states.shapes()
    rate = SHARE_OF_LIMIT * setup.placement.matmul_rate(config.model.dtype) / setup.placement.size
    typical = _typical_turn(expected, rate)
    may_try = setup.placement.is_present and jax.process_count() == 1
    is_short = (
        typical is not None and _counted(expected.ladder, typical, rate) < _LONGEST_TRIAL_SECONDS
    )
    is_as_planned = expected.ladder.devices == setup.placement.devices_per_client
    timed = typical if may_try and is_short and is_as_planned else None
    compiled = compiler(setup, timed)
    memory = memory_bytes(setup, compiled)
    room = setup.placement.memory_bytes
    fits = None if room is None else memory <= room
    least = None if room is None else least_devices_per_client(setup, memory, room)
    if absent:
        on_devices = absent.round_seconds(expected.turns, expected.ladder, config.model.dtype)
    else:
        tried = compiled(timed).times() if timed and fits is not False else None
        on_devices = _round_seconds(expected, rate, tried)
    # The host prepares a round while the devices take the one before.
    round_seconds = max(on_devices, _PREPARING_OVER_PLANNING * expected.host_seconds)
    cache_seconds = _prefix_operations(setup) / rate / schedule["devices_planned"]
    if room is not None and not fits:
        sharded = f"It would with speed.devices_per_client={least}. Or try" if least else "Try"
        too_large = (
            f"It will not fit: a device needs {decimal(memory)}, and JAX has {decimal(room)} "
            f"there. {sharded}, in this order: {'; '.join(ways_to_save_memory(config))}."
        )
        schedule["advice"].insert(0, too_large)
    noise = noise_against_signal(setup)
    return {
        "parameters": parameter_count(setup.whole_model),
        "trained_parameters": trained_count(setup.model),
        "devices": setup.placement.size,
        "device_kind": setup.placement.device.device_kind,
        "memory_bytes_per_device": memory,
        "peak_memory_gb": memory / 1e9,
        "fits": fits,
        "least_devices_per_client": least,
        **schedule,
        "noise_against_signal": noise and dataclasses.asdict(noise),
        "bytes_per_client": setup.algorithm.bytes_per_client(state),
        "disk_bytes": (config.checkpoint.keep + 1) * _checkpoint_bytes(setup, state),
        "seconds": config.rounds * round_seconds + cache_seconds,
        "cache_seconds": cache_seconds,
        "privacy": ledger.through(config.rounds).summary(config.extrapolate),
    }


def _checkpoint_bytes(setup: Experiment, state: ServerState) -> int:
    """Once every client that the run can reach has a memory."""
    config = setup.config
    clients = min(setup.plan.population, config.rounds * config.cohort_size)
    memories = 0 if state.clients is None else clients * byte_count(state.clients.like)
    return byte_count(setup.states.stored_part(state._replace(clients=None))) + memories


def _counted(ladder: ShapeLadder, turn: Turn, rate: float) -> float:
    """Its seconds, at `rate` operations a second."""
    lanes = turn.lanes / ladder.devices + ladder.fixed_cost / ladder.size(turn.shape)
    return turn.operations(ladder) / rate * lanes


def _typical_turn(expected: Forecast, rate: float) -> Turn | None:
    """The one on which a round spends the most time."""
    turns = expected.turns
    return max(
        turns, key=lambda turn: turns[turn] * _counted(expected.ladder, turn, rate), default=None
    )


def _round_seconds(expected: Forecast, rate: float, tried: Times | None) -> float:
    """From the typical turn: as it was tried, or else as counted."""
    if (typical := _typical_turn(expected, rate)) is None:
        return 0
    step = _counted(expected.ladder, typical, rate)
    times = tried or Times(server=0, chunk=0, step=step)
    replicas = expected.figures["devices_planned"] // expected.ladder.devices
    chunks = expected.clients / typical.lanes / replicas
    steps = (
        sum(n * _counted(expected.ladder, turn, rate) for turn, n in expected.turns.items()) / step
    )
    return times.server + chunks * times.chunk + steps * times.step


def _prefix_operations(setup: Experiment) -> float:
    """Those of filling the cache."""
    if setup.cache is None:
        return 0
    whole, rest = setup.whole_model, setup.model
    lengths = (split.samples[setup.cache.missing(split)] for split in setup.corpus.splits)
    positions, counts = np.unique(
        rest.front_end.frame_count(np.concatenate([*lengths])), return_counts=True
    )
    each = [whole.step_operations(1, n) - rest.step_operations(1, n) for n in positions.tolist()]
    return float(np.dot(counts, np.array(each, float)))
