"""Cohorts from ragged per-client arrays."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.checks import require_count, require_positive
from fl_jax.execution.wave import RaggedBatches
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.cohorts.population import CLIENTS_AT_ONCE, PADDING, Examples, Population
from fl_jax.federated.cohorts.schedule import LocalSchedule, capped_weights
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.secrecy import require_shared
from fl_jax.privacy.seeds import Lots, Purpose

# Under `epochs`, a wave of longer clients than this has fewer of them.
_STEPS_IN_WAVE = 16


class _Drawn(NamedTuple):
    """Some of a round's clients, and all their steps end to end.

    Attributes:
      reporting: How many clients the whole round has.
      ids, steps: [clients].
      owners, places, is_real: [batches, batch size]: whose example each is, which of theirs, and
        that it is no repeat. A last batch is padding.
    """

    round_number: int
    reporting: int
    ids: np.ndarray
    steps: np.ndarray
    examples: Examples
    owners: np.ndarray
    places: np.ndarray
    is_real: np.ndarray | None

    @property
    def present(self) -> np.ndarray:
        """The places of those who have any steps."""
        return np.flatnonzero(self.steps)

    def read(self, numbers: np.ndarray) -> PyTree:
        examples = self.examples.take(self.owners[numbers], self.places[numbers])
        return examples if self.is_real is None else (examples, self.is_real[numbers])


class ClientData:
    """Turns each client's arrays into a round's cohort, in shapes that seldom change.

    Examples:
      >>> clients = [np.ones((n, 3)) for n in (1, 5, 40, 2)]
      >>> data = ClientData(clients, CohortSampler(4, 2), batch_size=4, steps=2)
      >>> data.cohort(round_number=0).batches.shape[1:]
      (2, 4, 3)

    Args:
      clients: For each client, a pytree with leaves [examples, ...]. Clients differ only in their
        number of examples, which may be 0. Any sequence but a list or a tuple may load them on
        demand: only those who are drawn are read.
      sampler: Draws the cohorts; it also drives the shuffling.
      batch_size: Examples in a step. A short batch is filled by repeating its own examples.
      steps: Local steps in a round. Give this or `epochs`.
      epochs: Passes over the client's examples in a round.
      shuffle: Each pass takes the examples in a new order.
      weight_cap: Weighs a client by min(1, examples / weight_cap). The default is equal weights.
        A round with `weighting="examples"` uses no cap.
      with_mask: The loss gets `(examples, mask)`, where `mask` is False for the repeats.
    """

    def __init__(
        self,
        clients: Sequence[PyTree],
        sampler: CohortSampler,
        *,
        batch_size: int,
        steps: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        weight_cap: float | None = None,
        with_mask: bool = False,
    ) -> None:
        require_count("batch_size", batch_size)
        if weight_cap is not None:
            require_positive("weight_cap", weight_cap)
        if sampler.population != len(clients):
            raise ValueError(
                f"the sampler's population is {sampler.population}, but there are "
                f"{len(clients)} clients: its ε would be wrong"
            )
        self._population, self._sampler = Population(clients), sampler
        self._schedule = LocalSchedule(batch_size, steps, epochs, shuffle)
        self._batch_size, self._weight_cap, self._with_mask = batch_size, weight_cap, with_mask
        self._find_means = functools.partial(_means, self._population, weight_cap)
        unread = (1.0 if weight_cap is None else None, None)
        self._means = self._find_means() if self._population.is_in_memory else unread
        self._is_secret_unchecked = jax.process_count() > 1

    def cohort(self, round_number: int) -> Cohort:
        """One round's whole cohort, for `round`.

        A Poisson cohort is padded to a size that it almost never passes. It is never cut: a larger
        one costs a compilation. With `epochs`, its steps are padded to a power of 4, but `round`
        reads only the real ones, and compiles once.
        """
        drawn = self._whole(round_number)
        steps = self._schedule.steps or int(_power_of(4, drawn.steps.max(initial=4)))
        return self._cohort(drawn, drawn.present, self._width_for([drawn]), steps)

    def cohorts(self, start: int, stop: int) -> Cohort:
        """Those of rounds `start` to `stop` − 1 in one shape, stacked along a new first axis.

        `jax.lax.scan` can take `round` over them. All their batches are in memory at once, and
        with `epochs` every client is padded to the longest.
        """
        require_count("start", start, least=0)
        require_count("stop", stop, least=start + 1)
        rounds = [self._whole(number) for number in range(start, stop)]
        lengths = np.concatenate([drawn.steps[drawn.present] for drawn in rounds])
        # A single step has a program of its own, which no client's size may choose for the others.
        steps = self._schedule.steps or int(lengths.max(initial=2))
        if (lengths < steps).any():  # So that other rounds often have this shape too.
            steps = int(_power_of(2, steps))
        width = self._width_for(rounds)
        each = (self._cohort(drawn, drawn.present, width, steps) for drawn in rounds)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

    def waves(self, round_number: int, *, width: int | None = None) -> Iterator[Cohort]:
        """The same cohort for `stream_round`, in waves of at most `width` clients.

        The default width is 256 for each device. Memory follows neither the size of the cohort
        nor its longest client. Under `jax.distributed`, each process gets its own share.
        """
        if self._is_secret_unchecked and self._sampler.secret:
            require_shared(self._sampler.secret, "sampler")  # Or two could take one client.
            self._is_secret_unchecked = False
        devices = jax.local_device_count()
        if width is None:
            width = _round_up(min(self._usual_width(), CLIENTS_AT_ONCE * devices), devices)
        require_count("width", width)
        ids = self._sampler.draw(round_number)
        own = ids[jax.process_index() :: jax.process_count()]
        parts = (own[first : first + width] for first in range(0, max(len(own), 1), width))
        drawn = (self._drawn(part, int(round_number), len(ids)) for part in parts)
        return (wave for part in drawn for wave in self._waves_of(part, width, devices))

    def _waves_of(self, drawn: _Drawn, width: int, devices: int) -> Iterator[Cohort]:
        """Long clients come in narrow waves, for a user who reads their padded batches."""
        present, usual = drawn.present, min(width, self._usual_width())
        if self._schedule.steps or not len(present):
            yield self._cohort(drawn, present, width, self._schedule.steps or _STEPS_IN_WAVE, usual)
            return
        padded = _power_of(4, np.maximum(drawn.steps[present], _STEPS_IN_WAVE))
        for steps in np.unique(padded).tolist():
            narrow = max(width * _STEPS_IN_WAVE // steps, min(devices, width))
            alike = present[padded == steps]
            for first in range(0, len(alike), narrow):
                yield self._cohort(drawn, alike[first : first + narrow], narrow, steps, usual)

    def _usual_width(self) -> int:
        sampler = self._sampler
        margin = math.ceil(5 * math.sqrt(sampler.cohort_size)) * (sampler.sampling == "poisson")
        return min(sampler.cohort_size + margin, sampler.population)

    def _width_for(self, rounds: Sequence[_Drawn]) -> int:
        width, most = self._usual_width(), max(len(drawn.present) for drawn in rounds)
        while width < most:
            width *= 2
        return _round_up(width, jax.device_count())

    def _whole(self, round_number: int) -> _Drawn:
        ids = self._sampler.draw(round_number)
        return self._drawn(ids, int(round_number), len(ids))

    def _drawn(self, ids: np.ndarray, round_number: int, reporting: int) -> _Drawn:
        examples = self._population.read(ids)
        counts = examples.counts
        lots = Lots(self._sampler.generator(Purpose.SHUFFLING, round_number))
        steps = self._schedule.batches(ids, counts, np.ones(counts.sum(), int), lots)
        sizes = np.append(steps.counts, 0)  # The last batch is padding.
        rows, is_real = ragged.in_rows(sizes, self._batch_size)
        places = np.append(ragged.ranges(0, counts)[steps.examples], PADDING)[rows]
        owners = np.broadcast_to(np.append(steps.owners, 0)[:, None], rows.shape)
        batches = (owners, places, is_real if self._with_mask else None)
        per_client = np.bincount(steps.owners, minlength=len(ids))
        return _Drawn(round_number, reporting, ids, per_client, examples, *batches)

    def _cohort(
        self, drawn: _Drawn, chosen: np.ndarray, width: int, steps: int, usual: int | None = None
    ) -> Cohort:
        """The `chosen` of those clients, spread evenly to load any number of devices alike."""
        positions = np.arange(len(chosen)) * width // max(len(chosen), 1)

        def spread(of_drawn: np.ndarray, dtype: Any) -> np.ndarray:
            result = np.zeros(width, dtype)
            result[positions] = of_drawn[chosen]
            return result

        def for_all(value: float | None, dtype: Any) -> np.ndarray | None:
            return None if value is None else np.full(width, value, dtype)

        mask = np.arange(steps) < spread(drawn.steps, int)[:, None]
        firsts = spread(ragged.starts(drawn.steps), int)
        numbers = np.where(mask, firsts[:, None] + np.arange(steps), PADDING)
        if self._schedule.steps:
            batches = drawn.read(numbers)
        else:
            batches = RaggedBatches(numbers, drawn.read, usual or self._usual_width())
        counts = drawn.examples.counts
        # A cohort of everybody is the same in every round, so it may be used again.
        is_everybody = self._sampler.cohort_size == self._sampler.population
        return Cohort(
            batches,
            mask,
            client_ids=spread(drawn.ids, np.uint32),
            weights=spread(capped_weights(counts, self._weight_cap), np.float32),
            examples=spread(counts, np.float32),
            drawn_by=self._sampler,
            sampler_identity=for_all(self._sampler.identity, np.uint32),
            drawn_for=for_all(None if is_everybody else drawn.round_number, np.int32),
            reporting=for_all(drawn.reporting, np.int32),
            mean_weight=for_all(self._means[0], np.float32),
            mean_examples=for_all(self._means[1], np.float32),
            find_means=None if self._population.is_in_memory else self._find_means,
            doubt=getattr(self._population.clients, "doubt", None),
        )


def _means(population: Population, weight_cap: float | None) -> tuple[float, float]:
    """Of all the clients' weights, and of their numbers of examples."""
    return capped_weights(population.counts, weight_cap).mean(), population.counts.mean()


def _power_of(base: int, counts: np.ndarray | int) -> np.ndarray:
    """The least that holds each count."""
    return base ** np.ceil(np.log2(counts) / np.log2(base)).astype(int)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
