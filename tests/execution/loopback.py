"""Two Python processes that can find each other on this machine."""

import os
import socket
import subprocess
import sys


def srun(address, index):
    """What each of its two tasks finds in its environment."""
    host, port = address.split(":")
    own = {"JOB_ID": port, "STEP_NODELIST": host, "NTASKS": "2", "PROCID": index, "LOCALID": index}
    return {f"SLURM_{name}": x for name, x in own.items()} | {"JAX_COORDINATOR_PORT": port}


def run_two(arguments, environment=lambda address, index: {}):
    """`arguments` is (address, index) -> Python's. Returns each one's output, errors and status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    started = [
        subprocess.Popen(
            [sys.executable, *arguments(address, index)],
            env=os.environ
            | {"JAX_COORDINATOR_BIND_ADDRESS": address}
            | environment(address, index),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in "01"
    ]
    try:
        return [(*process.communicate(timeout=400), process.returncode) for process in started]
    finally:
        for process in started:
            process.kill()
