"""Times the private round of `fl-jax run` on fixed workloads of random features."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fl_jax.data.cohorts import Usage, wave_width
from fl_jax.errors import UsageError
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.waves import ClientPlan, lay_out
from fl_jax.speech.batch import Batch, Shape, position_count
from fl_jax.training import assembly
from fl_jax.training.config import Config
from fl_jax.training.config_files import build_config, parse_override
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


WORKLOADS = {
    "tiny": Workload("tiny", 0.1, 0.0, 128, steps=2, batch_size=2, frames=96, labels=6),
    "small": Workload("small", 0.1, 0.0, 16, steps=4, batch_size=8, frames=96, labels=6),
    "medium": Workload("medium", 0.3, 0.3, 4, steps=3, batch_size=4, frames=600, labels=80),
    # 120 s of audio a step, in utterances of 15 s at 14 characters a second.
    "paper": Workload("baseline", 0.3, 0.3, 8, 10, 8, frames=1500, labels=210, dtype="bfloat16"),
}


def workload_config(name: str, overrides: Sequence[str] = ()) -> Config:
    if name not in WORKLOADS:
        raise UsageError(f"There is no workload {name}. Choose from: {', '.join(WORKLOADS)}.")
    workload = WORKLOADS[name]
    settings = {
        "rounds": 5,
        "cohort_size": workload.cohort_size,
        "model.preset": workload.preset,
        "model.dropout": workload.dropout,
        "model.layer_drop": workload.layer_drop,
        "model.dtype": workload.dtype,
        "client.steps": workload.steps,
        "client.batch_size": workload.batch_size,
        "clipping.kind": "per_layer",
        "privacy.noise_multiplier": 0.01,
    }
    return build_config(
        ("", *pair) for pair in (*settings.items(), *map(parse_override, overrides))
    )


def bench(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The median time of `rounds` rounds, after those that compile."""
    config = workload_config(name, overrides)
    mesh, task = assembly.build_mesh(config.devices), assembly.build_task(config, _TOKENS)
    noise = config.privacy.noise_multiplier or 0
    algorithm = assembly.build_algorithm(config, task, mesh, noise)
    state = algorithm.init(assembly.working_form(config, task, task.init(jax.random.key(0))))
    workload, steps = WORKLOADS[name], config.client.steps or 1
    shape = Shape(
        int(config.client.batch_size), position_count(workload.frames), 1, workload.labels
    )
    width = wave_width(shape, steps, mesh.size, assembly.wave_clients_per_device(config, mesh))
    batches = random_batches((width, steps), shape, workload.frames)
    plans = [ClientPlan(client, [()] * steps, 1.0) for client in range(config.cohort_size)]

    def waves(round_number: int, usage: Usage) -> Iterator[Cohort]:
        for layout in lay_out(plans, width=width, steps=steps, devices=mesh.size):
            yield layout.cohort(batches)

    # Rounds overlap by one, so the first two share the compilation and the last is cut short.
    rounds = take_rounds(algorithm, state, waves, jax.random.key(0), config.rounds + 3)
    times = [finished.speed["seconds"] for finished in rounds]
    seconds = statistics.median(times[2:-1])
    steps_per_device = -(-config.cohort_size // mesh.size) * steps
    return {
        "workload": name,
        "seconds_per_round": seconds,
        "compile_seconds": max(sum(times) - seconds * len(times), 0),
        "parameters": task.parameter_count,
        "seconds_per_local_step": seconds / steps_per_device,
        "cohort_size": config.cohort_size,
        "devices": mesh.size,
        "device_kind": mesh.local_devices[0].device_kind,
    }


def random_batches(leading: tuple[int, ...], shape: Shape, frames: int) -> Batch:
    rng, batches = np.random.default_rng(0), Batch.empty(leading, shape)
    batches.features[...] = rng.standard_normal(batches.features.shape, np.float32)
    batches.frames[...] = frames
    batches.numbers[...] = np.arange(shape.rows)[:, None]
    batches.labels[...] = rng.integers(1, _TOKENS, batches.labels.shape)
    return batches
