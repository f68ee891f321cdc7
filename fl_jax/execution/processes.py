"""The other processes of a run, which must be joined before JAX first computes."""

import contextlib
import os
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from fl_jax.cores import use_cpu_cores
from fl_jax.errors import UsageError, users_mistake

_PATIENCE: dict[str, Any] = {"heartbeat_timeout_seconds": 45, "shutdown_timeout_seconds": 45}
_TUNE_ALONE = "--xla_gpu_shard_autotuning=false"
# By default XLA waits for ever for a process that hangs. A sound one can be long in coming too,
# since each takes its own waves, and compiles for them.
_END_IF_HUNG = (
    "--xla_gpu_nccl_termination_timeout_seconds=3600",
    "--xla_gpu_execution_terminate_timeout=1h",
)


def join(
    *,
    coordinator: str | None = None,
    count: int | None = None,
    index: int | None = None,
    slurm: bool = False,
    devices: int | None = None,
) -> None:
    """Waits for the other processes of a run, if it has any. `devices` counts those of all."""
    method, processes = _launcher(coordinator, count, slurm)
    if method is None or jax.distributed.is_initialized():
        _join_a_tpu_pod()
        use_cpu_cores(devices)
        return
    if devices and devices % processes:
        raise UsageError(f"devices={devices} counts those of all {processes} processes, evenly.")
    use_cpu_cores(devices // processes if devices else None)
    _keep_standard_output_for_results()
    flags = os.environ.get("XLA_FLAGS", "")
    unset = [flag for flag in (_TUNE_ALONE, *_END_IF_HUNG) if flag.partition("=")[0] not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *unset])
    with users_mistake("hosts: "):
        jax.distributed.initialize(
            coordinator, count, index, cluster_detection_method=method, **_PATIENCE
        )
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        _connect_gloo()


def _launcher(coordinator: str | None, count: int | None, slurm: bool) -> tuple[str | None, int]:
    """JAX's name for what started the processes, or None if there is only this one. Their count."""
    if slurm:
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise UsageError("hosts.slurm=true works only in a task that `srun` started.")
        return "slurm", int(os.environ["SLURM_NTASKS"])
    if coordinator:
        return "deactivate", count or 1
    if (count := int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))) == 1:
        return None, 1
    if "OMPI_MCA_orte_hnp_uri" not in os.environ:
        raise UsageError(
            "JAX cannot find the first process under Open MPI 5. Give hosts.coordinator, "
            "hosts.count and hosts.index=${oc.env:OMPI_COMM_WORLD_RANK}."
        )
    return "ompi", count


def _join_a_tpu_pod() -> None:
    """Its hosts compute together unasked, but Orbax saves only for those that have joined."""
    if "TPU_ML_PLATFORM" in os.environ and not jax.distributed.is_initialized():
        # JAX may have started already, and a notebook's lone TPU has no pod to find.
        with contextlib.suppress(RuntimeError, ValueError, OSError):
            jax.distributed.initialize(**_PATIENCE)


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
