"""The benchmark's fixed workloads of speech."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fl_jax.config.overrides import parse_override
from fl_jax.config.parts import assembly, feeding
from fl_jax.config.settings import Config
from fl_jax.config.values import build_config
from fl_jax.data.partition import by_speaker
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.transcripts.alphabets import ALPHABETS
from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.ragged import Groups
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.speech.features.log_mel import HOP, WINDOW
from fl_jax.speech.tokenizer import Characters
from fl_jax.training.bench.made_up import LIBRISPEECH, NoisySplit, index_of
from fl_jax.training.rounds import CohortFeed

TOKENIZER = Characters(ALPHABETS["en"])
TIMED_ROUNDS = 7

_USUAL_ROUNDS, _USUAL_SEPARATION = 2000, 400
# The clients of a larger cohort share these speakers' speech, so that its features stay cached.
_MOST_SPEAKERS = 256
_SENTENCE_SECONDS = (14, 3, 15, 9, 12, 5, 16, 13, 2, 15, 11, 7, 14, 17, 6, 13)


@dataclasses.dataclass(frozen=True)
class Workload:
    """Made-up speakers, who are planned, packed, read and trained as a run's are.

    Attributes:
      model: The settings that choose the model, and its trained part.
      speakers: From their number to the seconds of each one's utterances.
    """

    model: Mapping[str, Any]
    cohort_size: int
    steps: int
    batch_size: int
    speakers: Callable[[int], list[np.ndarray]]
    characters_per_second: float

    def config(self, overrides: Sequence[str]) -> Config:
        settings = {
            "rounds": TIMED_ROUNDS,
            "cohort_size": self.cohort_size,
            **self.model,
            "client.steps": self.steps,
            "client.batch_size": self.batch_size,
            "clipping.kind": "per_layer",
            "privacy.noise_multiplier": 0.01,
        }
        pairs = (*settings.items(), *map(parse_override, overrides))
        return build_config(("", *pair) for pair in pairs)

    def speech(self, config: Config) -> tuple[Utterances, Groups]:
        """The utterances, and which of them each client has."""
        own = self.speakers(min(config.cohort_size, _MOST_SPEAKERS))
        speech = Utterances({"train": NoisySplit(index_of(own, self.characters_per_second), [])})
        speech.cache_room = config.speed.cache_mb * 2**20
        speakers = by_speaker(speech)
        return speech, speakers.chosen(np.arange(config.cohort_size) % len(speakers))

    def feed(self, config: Config, model: SpeechModel, placement: Placement) -> CohortFeed:
        """A run's feed, in which every client takes part each time."""
        model = feeding.model_for_training(config, model, placement)
        algorithm = assembly.build_algorithm(config, model, placement, plan_of(config))
        speech, clients = self.speech(config)
        everyone = CohortSampler(len(clients), len(clients), sampling="fixed", seed=0)
        draws = (everyone, config.seed, _USUAL_ROUNDS)
        return CohortFeed(config, speech, clients, model, algorithm, *draws)


def _uniform(
    model: Mapping[str, Any], clients: int, steps: int, batch_size: int, samples: int, labels: int
) -> Workload:
    rate = (labels - 2) * SAMPLE_RATE / samples  # Each end of a text gets a word boundary.
    own = np.full(steps * batch_size, samples / SAMPLE_RATE)
    return Workload(model, clients, steps, batch_size, lambda count: [own] * count, rate)


def _sentences(count: int) -> list[np.ndarray]:
    """Speaker k has the eight lengths from place 3k of `_SENTENCE_SECONDS`, which wraps round."""
    return [np.take(_SENTENCE_SECONDS, 3 * k + np.arange(8), mode="wrap") for k in range(count)]


def _short_sentences(count: int) -> list[np.ndarray]:
    """One for each speaker, from 2 to 8 s."""
    return [np.array([2 + (0.618 * k) % 1 * 6]) for k in range(count)]


def _samples(frames: int) -> int:
    """Those that give so many frames of log-mels."""
    return WINDOW + HOP * (frames - 1)


def _recognizer(preset: str, dropout: float, layer_drop: float) -> dict[str, Any]:
    return {"model.preset": preset, "model.dropout": dropout, "model.layer_drop": layer_drop}


_SMALL = _recognizer("small", 0.1, 0.0)
_IN_ORDER = _SMALL | {"client.shuffle": False}
_BY_SECONDS = _SMALL | {"client.unit": "seconds"}
_BASELINE = _recognizer("baseline", 0.3, 0.3) | {"model.dtype": "bfloat16"}
_NORMS_AND_BIASES = {
    "init_from": "hf:facebook/wav2vec2-base-960h",
    "train": ["lm_head.*", "encoder.layers.*.bias", "encoder.layers.*layer_norm.weight"],
}
_PARAKEET = {
    "init_from": "hf:nvidia/parakeet-ctc-0.6b",
    "train": ["encoder.layers.*.norm_out.bias"],
    "client.shuffle": False,
    "speed.shapes": 7,
}

# After the model come the clients, each one's steps, and the batch size.
WORKLOADS: dict[str, Workload] = {
    "sentences": Workload(_IN_ORDER, 16, 2, 4, _sentences, characters_per_second=14),
    "tiny": _uniform(_recognizer("tiny", 0.1, 0.0), 128, 2, 2, _samples(96), labels=6),
    "small": _uniform(_SMALL, 16, 4, 8, _samples(96), labels=6),
    "medium": _uniform(_recognizer("medium", 0.3, 0.3), 4, 3, 4, _samples(600), labels=80),
    "ragged": Workload(
        _BY_SECONDS, 16, 2, 60, LIBRISPEECH.seconds, LIBRISPEECH.characters_per_second
    ),
    "pretrained": _uniform(_NORMS_AND_BIASES, 16, 2, 1, SAMPLE_RATE, labels=6),
    "parakeet": Workload(_PARAKEET, 16, 1, 1, _short_sentences, characters_per_second=6),
    # 120 s of audio a step, in utterances of 15 s at 14 characters a second.
    "paper": _uniform(_BASELINE, 8, 10, 8, _samples(1500), labels=210),
}


def model_of(config: Config) -> SpeechModel:
    """A pretrained one is whole: nothing is cached."""
    from fl_jax.runs.sources.public_model import PublicModel, prepared_for_run  # Not for `doctor`.
    from fl_jax.runs.sources.stored_model import StoredModel

    start = StoredModel(config.init_from).content() if config.init_from else None
    if not isinstance(start, PublicModel):
        return assembly.build_model(config, TOKENIZER)
    english = {"language": "en", "alphabet": TOKENIZER.letters}
    return assembly.build_pretrained(config, prepared_for_run(start.checkpoint, config, english))


def plan_of(config: Config) -> PrivacyPlan:
    """As if the cohorts came from a population that allows any separation."""
    population = config.cohort_size * (config.privacy.separation or _USUAL_SEPARATION)
    # A short benchmark would leave correlated noise too few buffers to stand for a real run's.
    usual = dataclasses.replace(config, rounds=_USUAL_ROUNDS)
    parameters, z = assembly.design_parameters(usual, population), config.privacy.noise_multiplier
    parameters = dataclasses.replace(parameters, noise_multiplier=z or 0)
    return assembly.build_plan(config, parameters, assembly.build_clipping(config.clipping))
