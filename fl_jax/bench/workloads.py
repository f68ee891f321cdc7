"""The benchmark's fixed workloads."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fl_jax.bench.made_up import LIBRISPEECH, made_up_split, sentences_split
from fl_jax.config.files import parse_override
from fl_jax.config.settings import Config
from fl_jax.config.values import build_config
from fl_jax.data.cohorts import CLIENTS_PER_PLACE, WaveCounts
from fl_jax.data.corpus import Split
from fl_jax.data.partition import by_speaker
from fl_jax.data.shapes import SpeechSteps
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.transcripts.text import ALPHABETS
from fl_jax.errors import UsageError
from fl_jax.execution.assemble import assemble
from fl_jax.execution.placement import Placement
from fl_jax.execution.timetable import Job, MicroBatch, Timetable, buckets_for
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.round import FederatedAveraging
from fl_jax.models.speech_model import SpeechModel
from fl_jax.parts import assembly, feeding
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.sources.public_model import PublicModel, prepared_for_run
from fl_jax.sources.stored_model import StoredModel
from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.front_end import FrontEnd, position_count
from fl_jax.speech.tokenizer import Characters
from fl_jax.training.rounds import WaveSource
from fl_jax.trees.axes import take

TOKENIZER = Characters(ALPHABETS["en"])

_USUAL_ROUNDS, _USUAL_SEPARATION = 2000, 400


class Feed(NamedTuple):
    """A workload that is ready to run."""

    algorithm: FederatedAveraging
    waves: WaveSource


@dataclasses.dataclass(frozen=True)
class Workload(abc.ABC):
    """`model` holds the settings that choose the model, and its trained part."""

    model: Mapping[str, Any]
    cohort_size: int
    steps: int
    batch_size: int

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

    @abc.abstractmethod
    def feed(self, config: Config, model: SpeechModel, placement: Placement) -> Feed:
        """Round 0 has only to compile the others."""


@dataclasses.dataclass(frozen=True)
class RaggedWorkload(Workload):
    """Made-up speakers, who are planned, packed and read as a run's are.

    Attributes:
      speakers: From their number to their utterances.
    """

    speakers: Callable[[int], Split]

    def feed(self, config: Config, model: SpeechModel, placement: Placement) -> Feed:
        model = feeding.model_for_training(config, model, placement)
        algorithm = assembly.build_algorithm(config, model, placement, plan_of(config))
        speech = Utterances({"train": self.speakers(config.cohort_size)})
        speech.cache_room = config.speed.cache_mb * 2**20
        clients = by_speaker(speech)
        cohorts = feeding.build_cohorts(config, speech, clients, model, algorithm, config.seed)
        everyone = feeding.own_clients(np.arange(len(clients)), cohorts.planner, 1, 0)

        def waves(round_number: int, counts: WaveCounts) -> Iterator[AnyWave]:
            # The same steps in every round, so that no timed one meets a new shape.
            return cohorts.waves(everyone, 0, counts)

        return Feed(algorithm, waves)


@dataclasses.dataclass(frozen=True)
class UniformWorkload(Workload):
    """Random features of one length."""

    frames: int
    labels: int

    def feed(self, config: Config, model: SpeechModel, placement: Placement) -> Feed:
        algorithm = assembly.build_algorithm(config, model, placement, plan_of(config))
        shape, form = self.shape(config, model.front_end), SpeechSteps(model)
        own = math.ceil(config.cohort_size / placement.size)
        width = feeding.chunk_widths(model, algorithm, own)(shape)
        batches = take(self.batches(config, model.front_end, 1))
        steps = [[MicroBatch(shape, Batch(*arrays))] for arrays in zip(*batches, strict=True)]
        job = Job(0, 1.0, steps)
        useful = len(steps) * shape.rows * form.row_operations(shape.positions)
        timetable, buckets = (
            Timetable(placement.size, form.cost),
            buckets_for([job], form, width, own),
        )

        def waves(round_number: int, counts: WaveCounts) -> Iterator[AnyWave]:
            clients = range(config.cohort_size if round_number else 1)
            counts.useful_operations += len(clients) * useful
            at_once = CLIENTS_PER_PLACE * placement.size * width
            for first in clients[::at_once]:
                jobs = [job._replace(client_id=k) for k in clients[first : first + at_once]]
                for plan in timetable.plan(jobs, buckets):
                    counts.add(plan, timetable, form)
                    yield assemble(plan, form, Batch.copy_to)

        return Feed(algorithm, waves)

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

WORKLOADS: dict[str, Workload] = {
    "sentences": RaggedWorkload(
        _recognizer("small", 0.1, 0.0) | {"client.shuffle": False},
        16,
        steps=2,
        batch_size=4,
        speakers=sentences_split,
    ),
    "tiny": UniformWorkload(
        _recognizer("tiny", 0.1, 0.0), 128, steps=2, batch_size=2, frames=96, labels=6
    ),
    "small": UniformWorkload(
        _recognizer("small", 0.1, 0.0), 16, steps=4, batch_size=8, frames=96, labels=6
    ),
    "medium": UniformWorkload(
        _recognizer("medium", 0.3, 0.3), 4, steps=3, batch_size=4, frames=600, labels=80
    ),
    "ragged": RaggedWorkload(
        _recognizer("small", 0.1, 0.0) | {"client.unit": "seconds"},
        16,
        steps=2,
        batch_size=60,
        speakers=functools.partial(made_up_split, LIBRISPEECH),
    ),
    "pretrained": UniformWorkload(
        _NORMS_AND_BIASES, 16, steps=2, batch_size=1, frames=16_000, labels=6
    ),
    # 120 s of audio a step, in utterances of 15 s at 14 characters a second.
    "paper": UniformWorkload(
        _recognizer("baseline", 0.3, 0.3, "bfloat16"), 8, 10, 8, frames=1500, labels=210
    ),
}


def model_of(config: Config) -> SpeechModel:
    """A pretrained one is whole: nothing is cached."""
    start = StoredModel(config.init_from).content() if config.init_from else None
    if not isinstance(start, PublicModel):
        return assembly.build_model(config, TOKENIZER)
    english = {"language": "en", "alphabet": TOKENIZER.letters}
    return assembly.build_pretrained(config, prepared_for_run(start.checkpoint, config, english))


def find_workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise UsageError(f"There is no workload {name}. Choose from: {', '.join(WORKLOADS)}.")
    return WORKLOADS[name]


def plan_of(config: Config) -> PrivacyPlan:
    """As if the cohorts came from a population that allows any separation."""
    population = config.cohort_size * (config.privacy.separation or _USUAL_SEPARATION)
    # A short benchmark would leave correlated noise too few buffers to stand for a real run's.
    parameters = assembly.design_parameters(
        dataclasses.replace(config, rounds=_USUAL_ROUNDS), population
    )
    parameters = dataclasses.replace(
        parameters, noise_multiplier=config.privacy.noise_multiplier or 0
    )
    return assembly.build_plan(config, parameters, assembly.build_clipping(config.clipping))
