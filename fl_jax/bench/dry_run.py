"""What an experiment would cost and guarantee, found without training or writing anything."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fl_jax.bench.cost import matmul_rate
from fl_jax.bench.foresight import foresee
from fl_jax.execution import processes
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.server import ServerState
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.parts import accounts
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.folder import RunFolder
from fl_jax.speech.batch import Batch
from fl_jax.training import run_settings
from fl_jax.training.checkpoint_state import stored_part
from fl_jax.training.experiment import Experiment
from fl_jax.training.run import checked_ledger
from fl_jax.trees.layers import byte_count

# About what `fl-jax bench` reaches; see docs/performance.md.
_SHARE_OF_LIMIT = 0.4


def dry_run(
    experiment: str | Path, overrides: Sequence[str] = (), devices_planned: int | None = None
) -> dict[str, Any]:
    config = run_settings.load_experiment(experiment, overrides)
    processes.join(**dataclasses.asdict(config.hosts), devices=config.devices)
    folder = RunFolder(str(config.out))
    setup = Experiment(run_settings.continued(folder, config), folder)
    resumed = max(saved_rounds(folder.checkpoints), default=0)
    ledger = checked_ledger(setup, folder, resumed)
    schedule = foresee(setup, range(resumed, config.rounds) or range(resumed), devices_planned)
    rate = matmul_rate(setup.placement, config.model.dtype) / setup.placement.size
    rate *= _SHARE_OF_LIMIT * schedule["devices_planned"] * (schedule["device_busy"] or 1)
    cache_seconds = _prefix_operations(setup) / rate
    state = setup.state_shapes()
    return {
        "parameters": parameter_count(setup.whole_model),
        "trained_parameters": trained_count(setup.model),
        "devices": setup.placement.size,
        "device_kind": setup.placement.device.device_kind,
        "memory_bytes_per_device": _memory(setup, state),
        **schedule,
        "bytes_per_client": 4 * trained_count(setup.model),
        "disk_bytes": (config.checkpoint.keep + 1) * byte_count(stored_part(setup, state)),
        "seconds": config.rounds * schedule["operations_per_round"] / rate + cache_seconds,
        "cache_seconds": cache_seconds,
        "privacy": accounts.privacy_summary(ledger.through(config.rounds), config.extrapolate),
    }


def _memory(setup: Experiment, state: ServerState) -> int:
    """The compiler's figure for a round in which each device has the dearest chunk."""
    ladder = setup.cohorts.ladder
    chunks = ((own.width, shape) for own in setup.cohorts.buckets.values() for shape in own.shapes)
    width, shape = max(chunks, key=lambda chunk: chunk[0] * ladder.cost(chunk[1]))
    mask = np.ones((width * setup.placement.size, 1), bool)
    cohort = Cohort(Batch.empty(mask.shape, shape, ladder.model.front_end), mask)
    compiled = jax.jit(setup.algorithm.round).lower(state, cohort, setup.key).compile()
    memory = compiled.memory_analysis()
    return sum(getattr(memory, f"{part}_size_in_bytes") for part in ("argument", "temp", "output"))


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
