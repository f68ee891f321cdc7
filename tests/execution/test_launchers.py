"""Who joins whom. JAX's own detection reads stand-ins, and only loopback is ever contacted."""

import os
import socket
import sys
import threading
import types
from unittest import mock

import jax
import pytest
from jax._src import distributed, xla_bridge
from jax._src.clusters import cloud_tpu_cluster

from fl_jax import UsageError
from fl_jax.execution import processes, watchdog
from tests.execution.loopback import run_two, srun

BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = BATCH | {"SLURM_STEP_NODELIST": "node[3-6]", "SLURM_PROCID": "2"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": "1" for name in ("RANK", "LOCAL_RANK")} | {
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_MCA_orte_hnp_uri": "8192.0;tcp://127.0.0.1:34911",
}
GKE = {"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "a,b,c", "TPU_WORKER_ID": "2"}
METADATA = {"agent-worker-number": "1", "worker-network-endpoints": "a,b", "tpu-env": ""}


@pytest.fixture
def joined(monkeypatch):
    """Joins in that environment. Returns the coordinator, the count and the index, if any."""
    runtime, options = mock.Mock(), {}
    runtime.get_distributed_runtime_client().blocking_key_value_get.return_value = '""'
    monkeypatch.setattr(distributed, "_jax", runtime)
    monkeypatch.setattr(distributed, "global_state", state := distributed.State())
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (METADATA[key], 200))
    monkeypatch.setattr(cloud_tpu_cluster, "socket", types.SimpleNamespace(gethostbyname=str))
    monkeypatch.setattr(socket, "gethostname", str)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr(distributed.config, "update", options.__setitem__)
    monkeypatch.setattr(jax, "process_count", lambda: 1)
    monkeypatch.setattr(sys, "__stdout__", None)

    def join(environment, **hosts):
        is_tpu = "TPU_ML_PLATFORM" in environment
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", is_tpu)
        with mock.patch.dict(os.environ, environment, clear=True):
            processes.join(**hosts)
        return state.client and (state.coordinator_address, state.num_processes, state.process_id)

    join.options, join.client = options, runtime.get_distributed_runtime_client()
    return join


@pytest.mark.parametrize(
    ("environment", "hosts", "expected"),
    [
        (STEP, {}, ("node3:61447", 4, 2)),
        (STEP, {"slurm": True}, ("node3:61447", 4, 2)),
        (STEP | {"SLURM_STEP_ID": "1"}, {}, ("node3:61704", 4, 2)),
        (STEP, {"coordinator": "a:1", "count": 2, "index": 1}, ("a:1", 2, 1)),
        (STEP | OPEN_MPI, {}, ("127.0.0.1:61442", 2, 1)),
        (GKE | {"TPU_SKIP_MDS_QUERY": "1"}, {}, ("a:8482", 3, 2)),
        ({"TPU_ML_PLATFORM": "JAX"}, {}, ("a:8482", 2, 1)),
        (BATCH, {}, None),
        (BATCH | {"SLURM_ARRAY_TASK_ID": "3"}, {}, None),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, {}, None),
        (STEP | {"SLURM_PTY_PORT": "1"}, {}, None),
        (STEP | OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "1"}, {}, None),
        (STEP, {"count": 1}, None),
    ],
)
def test_only_processes_that_were_started_together_wait(joined, environment, hosts, expected):
    assert joined(environment, **hosts) == expected


def test_slurm_is_refused_outside_srun(joined):
    with pytest.raises(UsageError, match="srun"):
        joined(BATCH, slurm=True)


@pytest.mark.parametrize(("host", "visible"), [("own", "all"), ("shared", "0")])
def test_a_task_that_has_its_host_to_itself_takes_every_gpu(joined, monkeypatch, host, visible):
    def value_of(key, milliseconds):
        return f'"{"own" if key.endswith("/2") and "host" in key else "shared"}"'

    joined.client.blocking_key_value_get = value_of
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    joined(STEP)
    assert joined.options["jax_cuda_visible_devices"] == visible


APART = """
import jax, os, subprocess, sys
from fl_jax.execution import processes
processes.join(work=os.environ["SLURM_PROCID"], devices=1)
print(jax.process_count(), jax.process_index(), jax.device_count(), flush=True)
if os.environ["SLURM_PROCID"] == "1":  # Its next command, which the other task does not have.
    again = "from fl_jax.execution import processes; processes.join()"
    subprocess.run([sys.executable, "-c", again], check=True)
"""


def test_tasks_with_work_of_their_own_part():
    results = run_two(lambda *_: ["-c", APART], srun)
    assert [(out, status) for out, _, status in results] == [("1 0 1\n", 0)] * 2, results


HUNG = """
import jax, signal, threading
from fl_jax.execution import processes
from fl_jax.execution.placement import Placement
from fl_jax.signals import stop_signals
processes._PATIENCE.update(heartbeat_timeout_seconds=15)
with stop_signals(deferred=True) as signals:
    processes.join(devices=2)
    signal.raise_signal(signal.SIGTERM)  # JAX would take it.
    print(list(map(int, signals)), flush=True)
    if jax.process_index():
        threading.Event().wait()
    with processes.watched(minutes=0.02):
        Placement.over().gather(1)
"""


def test_a_process_that_hangs_ends_both():
    waiting, hung = run_two(lambda *_: ["-c", HUNG], srun)
    assert (waiting[0], waiting[2], hung[2] != 0) == ("[15]\n", 1, True), waiting[1]
    assert "hung for 0.02 minutes" in waiting[1]


def test_a_call_that_is_made_again_is_no_hang(monkeypatch):
    def call(place):
        return watchdog._is_still_at(threading.get_ident(), place)

    monkeypatch.setattr(sys, "_current_frames", lambda: {threading.get_ident(): sys._getframe(2)})
    _, place = call(None)
    assert not call(place)[0]
