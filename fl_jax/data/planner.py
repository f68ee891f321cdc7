"""Which utterances a client trains on in a round, and in which steps."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from fl_jax.data.grouping import balance_batches
from fl_jax.data.utterances import Utterances
from fl_jax.federated.cohorts.layout import ClientPlan
from fl_jax.federated.cohorts.schedule import LocalSchedule, capped_weight
from fl_jax.privacy.seeds import Purpose, generator
from fl_jax.speech.front_end import SAMPLE_RATE

_MOST_CLIPS_A_UNIT = 50


@dataclasses.dataclass(frozen=True)
class Planner:
    """Decides what each client trains on, from the corpus's index alone.

    Attributes:
      clients: Each client's utterances.
      in_seconds: Batch sizes and the weight cap are in seconds of audio, not in utterances.
      by_examples: A client's weight is its amount of data, with no cap.
      max_seconds, max_tokens: Longer utterances are left out of training.
    """

    utterances: Utterances
    clients: Sequence[np.ndarray]
    schedule: LocalSchedule
    seed: int
    in_seconds: bool = False
    weight_cap: float | None = None
    by_examples: bool = False
    max_seconds: float = 30.0
    max_tokens: int = 400

    def plan(self, client: int, round_number: int) -> ClientPlan:
        rng = generator(self.seed, Purpose.SHUFFLING, round_number, client)
        own = self.clients[client]
        is_weighed = self.by_examples or self.weight_cap is not None
        if self.schedule.steps and self.schedule.shuffle and not is_weighed:
            # A few steps reach only the start of a shuffle, so a large client is spared the rest.
            reach = math.ceil(self.schedule.steps * self.schedule.batch_size * _MOST_CLIPS_A_UNIT)
            own = rng.choice(own, reach, replace=False) if len(own) > reach else own
        own = self.trainable(own)
        sizes = self.utterances.samples[own] / SAMPLE_RATE if self.in_seconds else np.ones(len(own))
        batches = [own[batch].tolist() for batch in self.schedule.batches(sizes, rng)]
        if self.schedule.shuffle:
            batches = balance_batches(batches, self.utterances.samples, not self.in_seconds, rng)
        weight = sizes.sum() if self.by_examples else capped_weight(sizes.sum(), self.weight_cap)
        return ClientPlan(client, batches, weight, sizes.sum())

    @functools.cached_property
    def work(self) -> np.ndarray:
        """For each client, roughly the samples of audio in its round, without planning one."""
        samples = self.utterances.samples
        totals = np.array([samples[own].sum() for own in self.clients], float)
        if not self.schedule.steps:
            return totals * self.schedule.epochs
        counts = np.array([max(len(own), 1) for own in self.clients])
        full = self.schedule.batch_size * (SAMPLE_RATE if self.in_seconds else totals / counts)
        return self.schedule.steps * np.minimum(totals, full)

    def trainable(self, indices: np.ndarray) -> np.ndarray:
        return indices[self.utterances.samples[indices] <= self.max_seconds * SAMPLE_RATE]
