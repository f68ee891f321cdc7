"""The other processes of a run, which must be joined before JAX first computes."""

import os
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from fl_jax.cores import use_cpu_cores
from fl_jax.errors import UsageError, users_mistake

_SECONDS_TO_MISS_A_PEER = 45
_TUNE_ALONE = "--xla_gpu_shard_autotuning=false"


def join(
    *,
    coordinator: str | None = None,
    count: int | None = None,
    index: int | None = None,
    slurm: bool = False,
    devices: int | None = None,
) -> None:
    """Waits for the other processes of a run, if it has any. `devices` counts those of all."""
    if not (slurm or coordinator) or jax.distributed.is_initialized():
        use_cpu_cores(devices)
        return
    if slurm and "SLURM_STEP_NODELIST" not in os.environ:
        raise UsageError("hosts.slurm=true works only in a task that `srun` started.")
    processes = int(os.environ["SLURM_NTASKS"]) if slurm else count or 1
    if devices and devices % processes:
        raise UsageError(f"devices={devices} counts those of all {processes} processes, evenly.")
    use_cpu_cores(devices // processes if devices else None)
    _keep_standard_output_for_results()
    if "xla_gpu_shard_autotuning" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_TUNE_ALONE}"
    with users_mistake("hosts: "):
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="slurm" if slurm else "deactivate",
            heartbeat_timeout_seconds=_SECONDS_TO_MISS_A_PEER,
            shutdown_timeout_seconds=_SECONDS_TO_MISS_A_PEER,
        )
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        _connect_gloo()


def is_writer() -> bool:
    """Only the first process writes files, progress and results. A TPU pod has several unasked."""
    return jax.process_index() == 0


def may_cache_programs() -> bool:
    """Not where processes tune kernels together: one that finds a program would stall the rest."""
    return jax.process_count() == 1 or _TUNE_ALONE in os.environ.get("XLA_FLAGS", "")


def _connect_gloo() -> None:
    """While the processes are still in step.

    Gloo connects a group of devices at its first exchange, and then waits only 30 s for a late
    one. A run has two kinds of group: one device of each process, and all devices.
    """
    multihost_utils.process_allgather(np.int32(0))
    total = jax.shard_map(
        lambda: jax.lax.psum(jax.lax.axis_index("all"), "all"),
        mesh=Mesh(np.array(jax.devices()), ("all",)),
        in_specs=(),
        out_specs=PartitionSpec(),
    )
    jax.block_until_ready(jax.jit(total)())


def _keep_standard_output_for_results() -> None:
    """Gloo and NCCL greet on descriptor 1. That becomes standard error, for all but Python."""
    if (original := sys.__stdout__) and sys.stdout is original:
        original.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=original.encoding)
        os.dup2(2, 1)
