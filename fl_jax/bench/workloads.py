"""Fixed workloads of random features."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fl_jax.config.files import parse_override
from fl_jax.config.settings import Config
from fl_jax.config.values import build_config
from fl_jax.data_prep.text import ALPHABETS
from fl_jax.errors import UsageError
from fl_jax.federated.placement import Placement
from fl_jax.models.pretrained.checkpoint import Checkpoint
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import FrontEnd, position_count
from fl_jax.speech.tokenizer import Characters
from fl_jax.training import assembly
from fl_jax.training.pretrained_start import prepared_for_run
from fl_jax.training.stored_model import StoredModel

TOKENIZER = Characters(ALPHABETS["en"])


@dataclasses.dataclass(frozen=True)
class Workload:
    """`model` holds the settings that choose the model, and its trained part."""

    model: Mapping[str, Any]
    cohort_size: int
    steps: int
    batch_size: int
    frames: int
    labels: int

    def config(self, overrides: Sequence[str]) -> Config:
        settings = {
            "rounds": 7,
            "cohort_size": self.cohort_size,
            **self.model,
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


def _recognizer(
    preset: str, dropout: float, layer_drop: float, dtype: str = "float32"
) -> dict[str, Any]:
    return {
        "model.preset": preset,
        "model.dropout": dropout,
        "model.layer_drop": layer_drop,
        "model.dtype": dtype,
    }


_NORMS_AND_BIASES = {
    "init_from": "hf:facebook/wav2vec2-base-960h",
    "train": ["lm_head.*", "encoder.layers.*.bias", "encoder.layers.*layer_norm.weight"],
}

WORKLOADS = {
    "tiny": Workload(
        _recognizer("tiny", 0.1, 0.0), 128, steps=2, batch_size=2, frames=96, labels=6
    ),
    "small": Workload(
        _recognizer("small", 0.1, 0.0), 16, steps=4, batch_size=8, frames=96, labels=6
    ),
    "medium": Workload(
        _recognizer("medium", 0.3, 0.3), 4, steps=3, batch_size=4, frames=600, labels=80
    ),
    "pretrained": Workload(_NORMS_AND_BIASES, 16, steps=2, batch_size=1, frames=16_000, labels=6),
    # 120 s of audio a step, in utterances of 15 s at 14 characters a second.
    "paper": Workload(
        _recognizer("baseline", 0.3, 0.3, "bfloat16"), 8, 10, 8, frames=1500, labels=210
    ),
}


def model_of(config: Config, placement: Placement) -> SpeechModel:
    """A pretrained one is whole: nothing is cached."""
    start = StoredModel(config.init_from).content() if config.init_from else None
    if not isinstance(start, Checkpoint):
        return assembly.build_model(config, TOKENIZER, placement)
    english = {"language": "en", "alphabet": TOKENIZER.letters}
    return assembly.build_pretrained(config, prepared_for_run(start, config, english))


def find_workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise UsageError(f"There is no workload {name}. Choose from: {', '.join(WORKLOADS)}.")
    return WORKLOADS[name]


def plan_of(config: Config) -> PrivacyPlan:
    """One in which every client takes part."""
    clipping, z = assembly.build_clipping(config.clipping), config.privacy.noise_multiplier or 0
    return assembly.build_plan(config, config.cohort_size, clipping, z)
