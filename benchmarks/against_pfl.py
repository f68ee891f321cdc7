"""Times fl-jax and pfl-research in turn, and prints the ratio of their medians. See `make compare`.

pfl's figure is its best over every number of processes that divides the cores evenly.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.bench.workloads import TOKENIZER, WORKLOADS, UniformWorkload
from fl_jax.cores import core_count
from fl_jax.speech.front_end import SAMPLE_RATE
from fl_jax.speech.log_mel import FRAMES_PER_SECOND

PEER = Path(__file__).with_name("pfl_peer.py")
COMPARED = ("sentences", "tiny", "small", "medium", "pretrained")


def described(name: str, rounds: int) -> dict[str, Any]:
    """All that the peer needs to do the same work."""
    workload = WORKLOADS[name]
    config = workload.config([])
    shape = (workload.cohort_size, workload.steps * workload.batch_size)
    if isinstance(workload, UniformWorkload):
        frames, labels = np.full(shape, workload.frames), np.full(shape, workload.labels)
    else:
        speech = workload.speakers(workload.cohort_size)
        frames, labels = speech.samples * FRAMES_PER_SECOND // SAMPLE_RATE, speech.text_lengths
    return {
        "cohort_size": workload.cohort_size,
        "steps": workload.steps,
        "batch_size": workload.batch_size,
        "frames": frames.reshape(shape).tolist(),
        "labels": labels.reshape(shape).tolist(),
        **config.model.size._asdict(),
        "heads": config.model.heads,
        "dropout": config.model.dropout,
        "layer_drop": config.model.layer_drop,
        "tokens": TOKENIZER.size,
        "checkpoint": config.init_from and config.init_from.removeprefix("hf:"),
        "learning_rate": config.client.learning_rate,
        "clip_norm": config.client.clip_norm,
        "bound": config.clipping.bound,
        "noise_multiplier": config.privacy.noise_multiplier,
        "rounds": rounds,
    }


def time_ours(name: str, rounds: int) -> float:
    command = [sys.executable, "-m", "fl_jax", "bench", name, f"rounds={rounds}", "--json"]
    return json.loads(subprocess.check_output(command))["seconds_per_round"]


def time_peer(python: str, name: str, rounds: int, processes: int) -> float:
    """Several processes are pfl's own distributed mode, on loopback."""
    command = [python, "-W", "ignore", str(PEER), json.dumps(described(name, rounds))]
    common = os.environ | {"OMP_NUM_THREADS": str(core_count() // processes)}
    environments = [common]
    if processes > 1:
        addresses = ",".join(f"127.0.0.1:{free_port()}" for _ in range(processes))
        common |= {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": "lo"}
        environments = [common | {"PFL_WORKER_RANK": str(rank)} for rank in range(processes)]
    workers = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for env in environments]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        sys.exit(f"pfl-research failed on {name}, in {processes} processes.")
    return float(outputs[0].splitlines()[-1])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def compare(python: str, name: str, turns: int, rounds: int) -> dict[str, Any]:
    cores = core_count()
    most = min(cores, WORKLOADS[name].cohort_size)
    peer: dict[int, list[float]] = {n: [] for n in range(1, most + 1) if cores % n == 0}
    ours = []
    for _ in range(turns):
        ours.append(time_ours(name, rounds))
        for processes, times in peer.items():
            times.append(time_peer(python, name, rounds, processes))
    best = min(peer, key=lambda processes: statistics.median(peer[processes]))
    return {
        "workload": name,
        "ratio": statistics.median(peer[best]) / statistics.median(ours),
        "fl_jax_seconds": ours,
        "pfl_seconds": peer[best],
        "pfl_processes": best,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(COMPARED)}; by default all")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has pfl and torch")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7, help="timed in each turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(COMPARED):
        parser.error(f"pfl-research has no counterpart of {', '.join(sorted(unknown))}")
    for name in arguments.workloads or COMPARED:
        result = compare(arguments.peer_python, name, arguments.turns, arguments.rounds)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
