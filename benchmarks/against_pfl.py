"""Times fl-jax and pfl-research in turn, and prints the ratio of their medians. See `make compare`.

On a CPU, pfl's figure is its best over every number of processes that divides the cores evenly.
Where there are GPUs, each simulator gets the first.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.cores import core_count, has_nvidia_gpu
from fl_jax.speech.features.log_mel import LogMel
from fl_jax.training.bench import classifiers
from fl_jax.training.bench.classifiers import CLASSIFIERS
from fl_jax.training.bench.workloads import TOKENIZER, WORKLOADS

PEER = Path(__file__).with_name("pfl_peer.py")
ON_GPU = has_nvidia_gpu() and os.environ.get("JAX_PLATFORMS") != "cpu"
# By workload, its cohort. A GPU needs large ones.
COHORTS = (
    (
        {"paper": 8, "sentences": 256, "tiny": 1024}
        if ON_GPU
        else {"sentences": 16, "tiny": 128, "small": 16, "medium": 4, "pretrained": 16}
    )
    | {"parakeet": 16}
    | {name: workload.cohort_size for name, workload in CLASSIFIERS.items()}
)


def described(name: str, rounds: int, settings: list[str]) -> dict[str, Any]:
    """All that the peer needs to do the same work."""
    own = described_classifier(name) if name in CLASSIFIERS else described_speech(name, settings)
    return own | {"name": name, "on_gpu": ON_GPU, "cohort_size": COHORTS[name], "rounds": rounds}


def described_classifier(name: str) -> dict[str, Any]:
    workload = CLASSIFIERS[name]
    return {
        "batch_size": workload.batch_size,
        "examples": workload.example_counts()[: COHORTS[name]].tolist(),
        "shape": workload.shape,
        "classes": classifiers.CLASSES,
        "dtype": "float32",
        "learning_rate": classifiers.LEARNING_RATE,
        "clip_norm": None,
        "bound": classifiers.BOUND,
        "noise_multiplier": classifiers.NOISE_MULTIPLIER,
    }


def described_speech(name: str, settings: list[str]) -> dict[str, Any]:
    workload = WORKLOADS[name]
    config = workload.config(settings)
    speech, clients = workload.speech(config)
    own = np.array(list(clients))
    samples = speech.samples[own]
    return {
        "steps": workload.steps,
        "batch_size": workload.batch_size,
        "frames": (samples if name == "pretrained" else LogMel(1).frame_count(samples)).tolist(),
        "labels": (speech.text_lengths[own] + 2).tolist(),  # With a word boundary at each end.
        **config.model.size._asdict(),
        "heads": config.model.heads,
        "dropout": config.model.dropout,
        "layer_drop": config.model.layer_drop,
        "dtype": config.model.dtype,
        "tokens": TOKENIZER.size,
        "checkpoint": config.init_from and config.init_from.removeprefix("hf:"),
        "learning_rate": config.client.learning_rate,
        "clip_norm": config.client.clip_norm,
        "bound": config.clipping.bound,
        "noise_multiplier": config.privacy.noise_multiplier,
    }


def time_ours(name: str, overrides: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "fl_jax", "bench", name, *overrides, "--json"]
    found = json.loads(subprocess.check_output(command))
    if ON_GPU and found["device_kind"] == "cpu":
        sys.exit("This machine has a GPU, and JAX does not use it. Run `fl-jax doctor`.")
    return found


def time_peer(python: str, work: str, processes: int) -> float:
    """Several processes are pfl's own distributed mode, on loopback."""
    command = [python, "-W", "ignore", str(PEER), work]
    common = os.environ | {"OMP_NUM_THREADS": str(core_count() // processes)}
    if not ON_GPU:
        common["CUDA_VISIBLE_DEVICES"] = ""
    environments = [common]
    if processes > 1:
        addresses = ",".join(f"127.0.0.1:{free_port()}" for _ in range(processes))
        common |= {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": "lo"}
        environments = [common | {"PFL_WORKER_RANK": str(rank)} for rank in range(processes)]
    workers = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for env in environments]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        sys.exit(f"pfl-research failed in {processes} processes.")
    return float(outputs[0].splitlines()[-1])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def compare(python: str, name: str, turns: int, rounds: int, dtype: str | None) -> dict[str, Any]:
    overrides = [f"rounds={rounds}", f"cohort_size={COHORTS[name]}", *["devices=1"] * ON_GPU]
    overrides += [f"model.dtype={dtype}"] if dtype and name in WORKLOADS else []
    cores, ours = core_count(), []
    most = 1 if ON_GPU else min(cores, COHORTS[name])
    peer: dict[int, list[float]] = {n: [] for n in range(1, most + 1) if cores % n == 0}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as work:
        print(json.dumps(described(name, rounds, overrides)), file=work, flush=True)
        for _ in range(turns):
            found = time_ours(name, overrides)
            ours.append(found["seconds_per_round"])
            for processes, times in peer.items():
                times.append(time_peer(python, work.name, processes))
    best = min(peer, key=lambda processes: statistics.median(peer[processes]))
    return {
        "workload": name,
        "cohort_size": COHORTS[name],
        "device_kind": found["device_kind"],
        "ratio": statistics.median(peer[best]) / statistics.median(ours),
        "fl_jax_seconds": ours,
        "pfl_seconds": peer[best],
        "pfl_processes": best,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(COHORTS)}; by default all")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has pfl and torch")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7, help="timed in each turn")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of a speech model")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(COHORTS):
        parser.error(f"this hardware has no comparison of {', '.join(sorted(unknown))}")
    for name in arguments.workloads or COHORTS:
        result = compare(
            arguments.peer_python, name, arguments.turns, arguments.rounds, arguments.dtype
        )
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
