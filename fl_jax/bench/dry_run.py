"""What an experiment would cost and guarantee, found without training or writing anything."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fl_jax.bench.cost import matmul_rate
from fl_jax.federated import processes
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.folder import RunFolder
from fl_jax.training import accounts, run_settings
from fl_jax.training.experiment import Experiment
from fl_jax.training.run import checked_ledger

# About what `fl-jax bench` reaches; see docs/performance.md.
_SHARE_OF_LIMIT = 0.4


def dry_run(experiment: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    config = run_settings.load_experiment(experiment, overrides)
    processes.join(**dataclasses.asdict(config.hosts), devices=config.devices)
    folder = RunFolder(str(config.out))
    setup = Experiment(run_settings.continued(folder, config), folder)
    ledger = checked_ledger(setup, resumed=max(saved_rounds(folder.checkpoints), default=0))
    parameters, work = parameter_count(setup.whole_model), setup.cohorts.typical_work()
    operations = config.cohort_size * np.mean(
        [steps * setup.model.step_operations(shape.rows, shape.positions) for steps, shape in work]
    )
    state = setup.state_shapes()
    stored = jax.tree.leaves(setup.checkpointed(state))
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in stored)
    largest = setup.cohorts.padding_wave(setup.cohorts.shapes.shapes[-1])
    largest = jax.tree.map(lambda x: x.repeat(jax.process_count(), axis=0), largest)
    memory = (
        jax.jit(setup.algorithm.round).lower(state, largest, setup.key).compile().memory_analysis()
    )
    rate = _SHARE_OF_LIMIT * matmul_rate(setup.placement, config.model.dtype)
    return {
        "parameters": parameters,
        "trained_parameters": trained_count(setup.model),
        "devices": setup.placement.size,
        "device_kind": setup.placement.device.device_kind,
        "memory_bytes_per_device": sum(
            getattr(memory, f"{part}_size_in_bytes") for part in ("argument", "temp", "output")
        ),
        "operations_per_round": float(operations),
        "bytes_per_client": 4 * trained_count(setup.model),
        "disk_bytes": (config.checkpoint.keep + 1) * state_bytes,
        "seconds": (config.rounds * float(operations) + _prefix_operations(setup)) / rate,
        "privacy": accounts.privacy_summary(ledger.through(config.rounds), config.extrapolate),
    }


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
