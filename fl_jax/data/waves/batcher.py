"""Which utterances a cohort's clients train on in a round, and in which steps."""

import dataclasses
import functools

import numpy as np

from fl_jax import ragged
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.grouping import balance_batches
from fl_jax.federated.cohorts.schedule import Draw, LocalSchedule, Minibatches, capped_weights
from fl_jax.privacy.seeds import Lots, Purpose, generator
from fl_jax.ragged import Groups
from fl_jax.speech.features.front_end import SAMPLE_RATE

# Of a large client, so many times the utterances that its steps usually take are shuffled.
_REACH = 16
# More utterances than any client has.
_MOST_OF_A_CLIENT = 2**32


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Decides what each client trains on, from the corpus's index alone.

    Attributes:
      clients: Each client's utterances.
      in_seconds: Batch sizes and the weight cap are in seconds of audio, not in utterances.
      by_examples: A client's weight is its amount of data, with no cap.
      max_seconds, max_tokens: Longer utterances are left out of training.
    """

    utterances: Utterances
    clients: Groups
    schedule: LocalSchedule
    seed: int
    in_seconds: bool = False
    weight_cap: float | None = None
    by_examples: bool = False
    max_seconds: float = 30.0
    max_tokens: int = 400

    def batches(
        self, clients: np.ndarray, round_number: int, seed: int | None = None
    ) -> Minibatches:
        """The steps of these clients, whose `examples` are indices of utterances."""
        lots = Lots(generator(self.seed if seed is None else seed, Purpose.SHUFFLING, round_number))
        own, counts = self._in_reach(clients, lots)
        schedule, sizes = self.schedule, np.ones(len(own), int)
        if self.in_seconds:
            schedule = dataclasses.replace(schedule, batch_size=schedule.batch_size * SAMPLE_RATE)
            sizes = self.utterances.samples[own].astype(int)
        steps = schedule.batches(clients, counts, sizes, lots)
        steps = steps._replace(examples=own[steps.examples])
        if not schedule.shuffle:
            return steps
        number = ragged.ranges(0, ragged.run_lengths(steps.owners))
        order = lots(Draw.ORDER_OF_STEPS, clients[steps.owners], number)
        lengths = self.utterances.samples[steps.examples]
        return balance_batches(steps, lengths, not self.in_seconds, order)

    @functools.cached_property
    def trainable(self) -> Groups:
        """Each client's utterances that are short enough."""
        return self.clients.filtered(self.utterances.samples <= self.max_seconds * SAMPLE_RATE)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """Of each client."""
        amounts = self._samples / SAMPLE_RATE if self.in_seconds else self.trainable.counts
        return amounts if self.by_examples else capped_weights(amounts, self.weight_cap)

    @functools.cached_property
    def work(self) -> np.ndarray:
        """For each client, roughly the samples of audio in its round, without drawing one."""
        totals, counts = self._samples.astype(float), self.trainable.counts.clip(1)
        if not self.schedule.steps:
            return totals * self.schedule.epochs
        full = self.schedule.batch_size * (SAMPLE_RATE if self.in_seconds else totals / counts)
        return self.schedule.steps * np.minimum(totals, full)

    @functools.cached_property
    def _samples(self) -> np.ndarray:
        return self.trainable.totals(self.utterances.samples)

    def _in_reach(self, clients: np.ndarray, lots: Lots) -> tuple[np.ndarray, np.ndarray]:
        """The clients' utterances end to end, and their counts.

        A few steps reach only the start of a shuffle, so a large client is spared the rest.
        """
        own, schedule = self.trainable.chosen(clients), self.schedule
        counts = own.counts
        if schedule.steps and schedule.shuffle:
            share = self.work[clients] / self._samples[clients].clip(1)
            counts = np.minimum(counts, _REACH * (schedule.steps + share * counts)).astype(int)
        owner, place = ragged.owners(counts), ragged.ranges(0, counts)
        if (is_large := (own.counts > counts)[owner]).any():
            # A random subset: draws with replacement, less their repeats.
            lot = lots(Draw.EXAMPLES_IN_REACH, clients[owner], place)
            drawn = (lot % own.counts[owner].astype(np.uint64)).astype(int)
            each_once = np.unique(owner * _MOST_OF_A_CLIENT + np.where(is_large, drawn, place))
            owner, place = np.divmod(each_once, _MOST_OF_A_CLIENT)
        return own.members[own.firsts[owner] + place], np.bincount(owner, minlength=len(clients))
