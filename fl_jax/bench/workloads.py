"""Fixed workloads of random features."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fl_jax.config.files import parse_override
from fl_jax.config.settings import Config
from fl_jax.config.values import build_config
from fl_jax.data_prep.text import ALPHABETS
from fl_jax.errors import UsageError
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import FrontEnd, position_count
from fl_jax.speech.tokenizer import Characters
from fl_jax.training import assembly

TOKENIZER = Characters(ALPHABETS["en"])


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

    def batches(self, config: Config, front_end: FrontEnd, clients: int) -> Batch:
        shape, rng = self.shape(config, front_end), np.random.default_rng(0)
        batches = Batch.empty((clients, config.client.steps or 1), shape, front_end)
        batches.features[...] = rng.standard_normal(batches.features.shape, np.float32)
        batches.frames[...] = self.frames
        batches.numbers[...] = np.arange(shape.rows)[:, None]
        batches.labels[...] = rng.integers(1, TOKENIZER.size, batches.labels.shape)
        return batches

    def shape(self, config: Config, front_end: FrontEnd) -> Shape:
        rows = max(int(config.client.batch_size), 1)
        return Shape(rows, position_count(self.frames, front_end.stride), 1, self.labels)


WORKLOADS = {
    "tiny": Workload("tiny", 0.1, 0.0, 128, steps=2, batch_size=2, frames=96, labels=6),
    "small": Workload("small", 0.1, 0.0, 16, steps=4, batch_size=8, frames=96, labels=6),
    "medium": Workload("medium", 0.3, 0.3, 4, steps=3, batch_size=4, frames=600, labels=80),
    # 120 s of audio a step, in utterances of 15 s at 14 characters a second.
    "paper": Workload("baseline", 0.3, 0.3, 8, 10, 8, frames=1500, labels=210, dtype="bfloat16"),
}


def find_workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise UsageError(f"There is no workload {name}. Choose from: {', '.join(WORKLOADS)}.")
    return WORKLOADS[name]


def plan_of(config: Config) -> PrivacyPlan:
    """One in which every client takes part."""
    clipping, z = assembly.build_clipping(config.clipping), config.privacy.noise_multiplier or 0
    return assembly.build_plan(config, config.cohort_size, clipping, z)
