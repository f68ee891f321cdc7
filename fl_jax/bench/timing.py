"""Times the private round of `fl-jax run` on fixed workloads of random features."""

import contextlib
import dataclasses
import resource
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fl_jax.bench.cost import explained_failures, matmul_rate, step_operations
from fl_jax.bench.plain_loop import time_plain_round
from fl_jax.config.files import build_config, parse_override
from fl_jax.config.settings import Config
from fl_jax.data.cohorts import Usage, wave_width
from fl_jax.errors import UsageError
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.waves import ClientPlan, Layout
from fl_jax.speech.batch import Batch, Shape, position_count
from fl_jax.training import assembly
from fl_jax.training.rounds import take_rounds

_TOKENS = 30


@dataclasses.dataclass(frozen=True)
class Workload:
    preset: str
    dropout: float
    layer_drop: float
    cohort_size: int
    steps: int
    batch_size: int
    frames: int
    labels: int
    dtype: str = "float32"

    def config(self, overrides: Sequence[str]) -> Config:
        settings = {
            "rounds": 7,
            "cohort_size": self.cohort_size,
            "model.preset": self.preset,
            "model.dropout": self.dropout,
            "model.layer_drop": self.layer_drop,
            "model.dtype": self.dtype,
            "client.steps": self.steps,
            "client.batch_size": self.batch_size,
            "clipping.kind": "per_layer",
            "privacy.noise_multiplier": 0.01,
        }
        return build_config(
            ("", *pair) for pair in (*settings.items(), *map(parse_override, overrides))
        )

    def batches(self, config: Config, clients: int) -> Batch:
        shape, rng = self.shape(config), np.random.default_rng(0)
        batches = Batch.empty((clients, config.client.steps or 1), shape)
        batches.features[...] = rng.standard_normal(batches.features.shape, np.float32)
        batches.frames[...] = self.frames
        batches.numbers[...] = np.arange(shape.rows)[:, None]
        batches.labels[...] = rng.integers(1, _TOKENS, batches.labels.shape)
        return batches

    def shape(self, config: Config) -> Shape:
        return Shape(
            max(int(config.client.batch_size), 1), position_count(self.frames), 1, self.labels
        )


WORKLOADS = {
    "tiny": Workload("tiny", 0.1, 0.0, 128, steps=2, batch_size=2, frames=96, labels=6),
    "small": Workload("small", 0.1, 0.0, 16, steps=4, batch_size=8, frames=96, labels=6),
    "medium": Workload("medium", 0.3, 0.3, 4, steps=3, batch_size=4, frames=600, labels=80),
    # 120 s of audio a step, in utterances of 15 s at 14 characters a second.
    "paper": Workload("baseline", 0.3, 0.3, 8, 10, 8, frames=1500, labels=210, dtype="bfloat16"),
}


def bench(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The median time of `rounds` rounds, after one of a single client that compiles them."""
    workload = _workload(name)
    config = workload.config(overrides)
    mesh, task = assembly.build_mesh(config.devices), assembly.build_task(config, _TOKENS)
    algorithm = assembly.build_algorithm(config, task, mesh, config.privacy.noise_multiplier or 0)
    shape, steps = workload.shape(config), config.client.steps or 1
    width = wave_width(shape, steps, mesh.size, assembly.wave_clients_per_device(config, mesh))
    batches = workload.batches(config, width)

    def waves(round_number: int, usage: Usage) -> Iterator[Cohort]:
        clients = range(config.cohort_size if round_number else 1)
        for first in clients[::width]:
            plans = [ClientPlan(k, [()] * steps, 1.0) for k in clients[first : first + width]]
            yield Layout(plans, width, steps).cohort(batches)

    with explained_failures(config):
        key = jax.random.key(0)
        state = algorithm.init(assembly.working_form(config, task, task.init(key)))
        rounds = take_rounds(algorithm, state, waves, key, 1 + config.rounds)
        del state
        with _compile_spans() as spans:
            _, *times = (finished.speed["seconds"] for finished in rounds)
    seconds, device = statistics.median(times), mesh.local_devices[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    peak = peak or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    operations = step_operations(config, task.parameter_count, shape.rows, shape.positions)
    limit = config.cohort_size * steps * operations / matmul_rate(mesh, config.model.dtype)
    clients_per_device = -(-config.cohort_size // mesh.size)
    return {
        "workload": name,
        "seconds_per_round": seconds,
        "compile_seconds": _covered_seconds(spans),
        "parameters": task.parameter_count,
        "seconds_per_local_step": seconds / clients_per_device / steps,
        "share_of_limit": limit / seconds,
        "peak_memory_bytes": peak,
        "cohort_size": config.cohort_size,
        "devices": mesh.size,
        "device_kind": device.device_kind,
    }


def sweep(name: str, overrides: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """`bench` over cohort sizes and device counts, against one device and against a plain loop."""
    workload = _workload(name)
    config = workload.config(overrides)
    most = assembly.build_mesh(config.devices).size
    counts = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
    task, batches = assembly.build_task(config, _TOKENS), workload.batches(config, 1)
    for size in (config.cohort_size, 4 * config.cohort_size):
        settings = [*overrides, f"cohort_size={size}"]
        plain = time_plain_round(workload.config(settings), task, batches)
        results = [bench(name, [*settings, f"devices={count}"]) for count in counts]
        for result in results:
            seconds = result["seconds_per_round"]
            yield result | {
                "plain_loop_seconds": plain,
                "speed_up": plain / seconds,
                "scaling_efficiency": results[0]["seconds_per_round"] / seconds / result["devices"],
            }


@contextlib.contextmanager
def _compile_spans() -> Iterator[list[tuple[float, float]]]:
    """When JAX traced, lowered and compiled. A slow first round also pays for touching memory."""
    spans = []

    def listen(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield spans
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


def _covered_seconds(spans: list[tuple[float, float]]) -> float:
    total = reached = 0.0
    for start, end in sorted(spans):  # They nest.
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def _workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise UsageError(f"There is no workload {name}. Choose from: {', '.join(WORKLOADS)}.")
    return WORKLOADS[name]
