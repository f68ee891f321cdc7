"""The other processes of a run, which must be joined before JAX first computes."""

import collections
import contextlib
import hashlib
import json
import logging
import os
import socket
import sys
import time
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from fl_jax.caches import cache_path
from fl_jax.cores import use_cpu_cores
from fl_jax.errors import UsageError, users_mistake
from fl_jax.execution import launchers
from fl_jax.execution.launchers import Launcher
from fl_jax.execution.watchdog import ending_if_hung

_PATIENCE: dict[str, Any] = {"heartbeat_timeout_seconds": 45, "shutdown_timeout_seconds": 45}
_TUNE_ALONE = "--xla_gpu_shard_autotuning=false"
_MILLISECONDS_OF_ONE_WAIT = 1000

log = logging.getLogger(__name__)

_exchanges = collections.Counter[str]()
_is_alone = False


def join(
    *,
    coordinator: str | None = None,
    count: int | None = None,
    index: int | None = None,
    slurm: bool = False,
    devices: int | None = None,
    work: str = "",
) -> None:
    """Waits for the other processes of a run, if it has any.

    Args:
      devices: Counts those of all.
      work: Tasks that were started together are one run only if they agree on this.
    """
    if _is_alone or jax.distributed.is_initialized() or (count == 1 and not coordinator):
        pass
    elif slurm or coordinator:
        launcher = launchers.slurm() if slurm else Launcher("deactivate", count or 1, "")
        _initialize(launcher.method, coordinator, count or launcher.tasks, index)
        _share_devices(count or launcher.tasks, devices)
    elif detected := launchers.of_several_tasks():
        if _meet(detected, work):
            _share_devices(detected.tasks, devices)
    elif launchers.is_tpu_host():
        # A pod's hosts compute together unasked, but Orbax saves only for those that have joined.
        # JAX may have started already, and a notebook's lone TPU has no pod to find.
        with contextlib.suppress(ValueError, OSError):
            _initialize(None)
    use_cpu_cores(devices)


def stay_alone() -> None:
    """From now on this process joins no other, whatever started it."""
    global _is_alone
    _is_alone = True


def _initialize(
    method: str | None,
    coordinator: str | None = None,
    count: int | None = None,
    index: int | None = None,
) -> None:
    if _TUNE_ALONE.partition("=")[0] not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_TUNE_ALONE}"
    # Its notifier would take SIGTERM from Python's handler, and nobody would ask it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        with users_mistake("hosts: "):
            jax.distributed.initialize(
                coordinator, count, index, cluster_detection_method=method, **_PATIENCE
            )
    except RuntimeError as error:
        raise UsageError(f"Cannot join the other processes: {error}") from error


def _meet(launcher: Launcher, work: str) -> bool:
    """Whether the tasks are one run. If not, they part, and none waits for another again."""
    parted = cache_path() / "parted" / hashlib.sha256(launcher.name.encode()).hexdigest()[:16]
    if xla_bridge.backends_are_initialized() or os.access(parted, os.F_OK):
        return False
    log.info("Meeting %d tasks. If only some run fl-jax, set hosts.count=1.", launcher.tasks)
    _initialize(launcher.method, count=launcher.tasks)
    if len(set(exchange("work", work))) == 1:
        return True
    jax.distributed.shutdown()
    vars(distributed.global_state).clear()  # It would still count the others.
    _use_every_gpu()
    stay_alone()
    with contextlib.suppress(OSError):  # For a task's next command.
        parted.parent.mkdir(0o700, parents=True, exist_ok=True)
        parted.touch()
    return False


def _share_devices(processes: int, devices: int | None) -> None:
    if devices and devices % processes:
        raise UsageError(f"devices={devices} counts those of all {processes} processes, evenly.")
    use_cpu_cores(devices // processes if devices else None)
    if exchange("host", socket.gethostname()).count(socket.gethostname()) == 1:
        _use_every_gpu()
    _keep_standard_output_for_results()
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        _connect_gloo()


def _use_every_gpu() -> None:
    """Under Slurm and Open MPI, JAX gives a task only one."""
    if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        for kind in ("cuda", "rocm"):
            own = os.environ.get(f"JAX_{kind.upper()}_VISIBLE_DEVICES", "all")
            jax.config.update(f"jax_{kind}_visible_devices", own)


def has_peers() -> bool:
    return jax.distributed.is_initialized() and distributed.global_state.num_processes > 1


def watched(minutes: float) -> contextlib.AbstractContextManager[None]:
    """Within it, a process that hangs ends them all."""
    return ending_if_hung(minutes) if has_peers() else contextlib.nullcontext()


def exchange(topic: str, value: Any, seconds: float = float("inf")) -> list[Any]:
    """Each process's value, which JSON must be able to hold. Every process has to call it.

    It goes through the coordinator and not the devices. So it may wait for days, lets signals
    through, and cannot be mistaken for a sum in which another process is still waiting.

    Raises:
      TimeoutError: After `seconds`.
    """
    state = distributed.global_state
    if not (has_peers() and state.client):
        return [value]
    _exchanges[topic] += 1
    keys = [f"fl-jax/{topic}/{_exchanges[topic]}/{n}" for n in range(state.num_processes)]
    state.client.key_value_set(keys[state.process_id], json.dumps(value))
    values, deadline = [], time.monotonic() + seconds
    for key in keys:
        while (text := _soon(state.client, key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(key)
        values.append(json.loads(text))
    return values


def _soon(client: Any, key: str) -> str | None:
    try:
        return client.blocking_key_value_get(key, _MILLISECONDS_OF_ONE_WAIT)
    except jax.errors.JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" in str(error):
            return None
        raise UsageError(f"Lost touch with the first process ({error!s:.150}).") from error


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
