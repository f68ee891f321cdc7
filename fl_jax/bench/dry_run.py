"""What an experiment would cost and guarantee, found without training or writing anything."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fl_jax.bench.cost import matmul_rate, step_operations
from fl_jax.config.files import load_config
from fl_jax.federated import processes as hosts
from fl_jax.runs.folder import RunFolder
from fl_jax.training import run_record
from fl_jax.training.experiment import Experiment

# About what `fl-jax bench` reaches; see docs/performance.md.
_SHARE_OF_LIMIT = 0.4


def dry_run(experiment: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    config = load_config(experiment, overrides)
    hosts.join(config.hosts, config.devices)
    folder = RunFolder(str(config.out))
    setup = Experiment(run_record.continued(folder, config), folder)
    setup.ledger.check(config.rounds)
    parameters, work = setup.task.parameter_count, setup.cohorts.typical_work()
    operations = config.cohort_size * np.mean(
        [steps * step_operations(config, parameters, *shape[:2]) for steps, shape in work]
    )
    state = setup.state_shapes()
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    largest = setup.cohorts.padding_wave(setup.cohorts.shapes.shapes[-1])
    largest = jax.tree.map(lambda x: x.repeat(jax.process_count(), axis=0), largest)
    memory = (
        jax.jit(setup.algorithm.round).lower(state, largest, setup.key).compile().memory_analysis()
    )
    rate = _SHARE_OF_LIMIT * matmul_rate(setup.mesh, config.model.dtype)
    return {
        "parameters": parameters,
        "devices": setup.mesh.size,
        "device_kind": setup.mesh.local_devices[0].device_kind,
        "memory_bytes_per_device": sum(
            getattr(memory, f"{part}_size_in_bytes") for part in ("argument", "temp", "output")
        ),
        "operations_per_round": float(operations),
        "bytes_per_client": 4 * parameters,
        "disk_bytes": (config.checkpoint.keep + 1) * state_bytes,
        "seconds": config.rounds * float(operations) / rate,
        "privacy": setup.ledger.summary(config.rounds),
    }
