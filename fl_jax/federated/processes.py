"""One run on several processes, through `jax.distributed`."""

import json
import os
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fl_jax.config.settings import Hosts
from fl_jax.errors import UsageError, users_mistake
from fl_jax.federated.placement import use_cpu_cores

_SECONDS_TO_MISS_A_PEER = 45


def join(hosts: Hosts, devices: int | None) -> None:
    """Waits for the other processes. It must come before JAX first computes."""
    if not (hosts.slurm or hosts.coordinator) or jax.distributed.is_initialized():
        return
    if hosts.slurm and "SLURM_STEP_NODELIST" not in os.environ:
        raise UsageError("hosts.slurm=true works only in a task that `srun` started.")
    count = int(os.environ["SLURM_NTASKS"]) if hosts.slurm else hosts.count or 1
    if devices and devices % count:
        raise UsageError(f"devices={devices} counts those of all {count} processes, evenly.")
    use_cpu_cores(devices and devices // count)
    _keep_standard_output_for_results()
    with users_mistake("hosts: "):
        jax.distributed.initialize(
            hosts.coordinator,
            hosts.count,
            hosts.index,
            cluster_detection_method="slurm" if hosts.slurm else "deactivate",
            heartbeat_timeout_seconds=_SECONDS_TO_MISS_A_PEER,
            shutdown_timeout_seconds=_SECONDS_TO_MISS_A_PEER,
        )


def is_writer() -> bool:
    """Only the first process writes files, progress and results. Asking does not start JAX."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def own_share(items: Any) -> Any:
    return items[jax.process_index() :: jax.process_count()]


def gather(value: Any) -> list[Any]:
    """Each process's value, which JSON must be able to hold. Every process has to call it."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # A power of two, since each length is compiled.
    padded = np.frombuffer(text.ljust(1 << max(longest, 64).bit_length()), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def _keep_standard_output_for_results() -> None:
    """Gloo and NCCL greet on descriptor 1. That becomes standard error, for all but Python."""
    if (original := sys.__stdout__) and sys.stdout is original:
        original.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=original.encoding)
        os.dup2(2, 1)
