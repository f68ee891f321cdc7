"""Refuses cohorts with which a private round's ε would be false."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fl_jax.errors import UsageError
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.privacy.noise import Noise, correlation_of
from fl_jax.privacy.sampling import SamplerDesign


class Census(NamedTuple):
    """What a round has to know of clients beyond those who train. It may come among the waves.

    Attributes:
      reporting: How many report by the sampler, with those who have nothing to train on. Each adds
        a share of Skellam noise, so the count must not follow their data.
      mean_weight: Of the whole population, by which a correction's messages are weighed.
    """

    reporting: Any = None
    mean_weight: Any = None


class Marks(NamedTuple):
    """What the waves of one round say of themselves, in arrays that a `jit` cannot hide.

    Attributes:
      identities, numbers: Of the sampler, and of its draw.
      clients: The ids, and whether each has a step.
      groups: The separation.
    """

    identities: list[Any]
    numbers: list[Any]
    clients: list[tuple[Any, Any]]
    groups: Any = 1


@dataclasses.dataclass
class Draws:
    """Where the cohort of one round, or each of its waves, came from.

    Attributes:
      planned: The design of the plan's sampler.
      noise: None in a round that adds none.
    """

    planned: SamplerDesign | None
    cohort_size: float
    noise: Noise | None
    remembers: bool
    by_examples: bool
    needs_mean_weight: bool
    census: Census = dataclasses.field(default_factory=Census)
    marks: Marks = dataclasses.field(default_factory=lambda: Marks([], [], []))

    def admitted(self, waves: Iterable[Cohort | AnyWave | Census]) -> Iterator[Cohort | AnyWave]:
        has_steps: Any = False
        for wave in waves:
            if isinstance(wave, Census):
                self.census = wave
            elif not isinstance(wave, Cohort):
                yield wave
            else:
                yield self._admit(wave)  # Its reader checks the shapes, before this goes on.
                if self.noise is not None and _is_readable(wave.client_ids, wave.step_mask):
                    has_steps |= _has_steps(wave)
                    if not wave.continues:
                        self.marks.clients.append((wave.client_ids, has_steps))
                        has_steps = False

    def _admit(self, cohort: Cohort) -> Cohort:
        """Refuses a cohort that is known not to be the plan's, or not to consist of people."""
        if self.noise is not None and cohort.doubt:
            raise ValueError(f"no ε would cover a person: {cohort.doubt}")
        design = self.planned
        if isinstance(cohort.drawn_by, SamplerDesign):
            self._check_sampler(design := cohort.drawn_by)
        if len(cohort.step_mask):
            mean = cohort.mean_examples if self.by_examples else cohort.mean_weight
            if mean is None and self.needs_mean_weight and cohort.find_means:
                mean = [cohort.find_means()[self.by_examples]]
            pairs = zip((cohort.reporting, mean), self.census, strict=True)
            self.census = Census(*(known if x is None else x[0] for x, known in pairs))
        if self.noise is not None:
            self.marks = self.marks._replace(groups=design.groups if design else 1)
            if cohort.sampler_identity is not None:
                self.marks.identities.append(cohort.sampler_identity)
            if cohort.drawn_for is not None:
                self.marks.numbers.append(cohort.drawn_for)
        return cohort

    def _check_sampler(self, design: SamplerDesign) -> None:
        if self.planned and design != self.planned._replace(is_secret=design.is_secret):
            raise ValueError(
                f"this cohort was drawn by {design}, which the plan does not account for: use "
                "plan.sampler(seed)"
            )
        if self.noise is None:
            return
        if self.planned and not design.is_secret:
            raise ValueError(
                "anyone can repeat this cohort's draw from its seed, and the plan's ε counts on "
                "secret cohorts: use plan.sampler(seed)"
            )
        if self.remembers:
            require_accountable_memory(design, self.noise)
        if design.cohort_size != self.cohort_size:
            warnings.warn(
                f"The sampler draws {design.cohort_size} clients and the round divides by "
                f"{self.cohort_size}, so the sampler's σ_DP is not the round's. A PrivacyPlan sets "
                "both.",
                stacklevel=7,
            )


def require_accountable_memory(sampler: SamplerDesign, noise: Noise | None) -> None:
    """A memory shows when its client was drawn. docs/memory.md proves that ε holds for the rest."""
    correlation = correlation_of(noise)
    is_sampled = sampler.cohort_size * sampler.groups < sampler.population
    is_proved = sampler.sampling == "poisson" and not correlation.buffers
    if is_sampled and not (is_proved or sampler.sampling == "separated" or correlation.bits):
        raise UsageError(
            f"Clients with a memory have no known ε under {correlation.kind} noise with "
            f"sampling={sampler.sampling}. Use sampling=separated, or sampling=poisson with "
            "independent or Skellam noise."
        )


def new_number(marks: Marks, last: np.ndarray, rounds_taken: np.ndarray) -> np.ndarray:
    """That of a round's cohort, which must be one new draw of distinct clients."""
    ids = _joined(np.asarray(own)[has_steps] for own, has_steps in marks.clients)
    ids, counts = np.unique(ids, return_counts=True)
    if (counts > 1).any():
        raise ValueError(
            f"client {ids[counts > 1][0]} is in this cohort twice, and could move the sum by more "
            "than the clipping bound. Give each client one row, with `continues` for more steps"
        )
    remedy = "Draw each round's cohort anew, for `int(state.round)`"
    if len(np.unique(_joined(marks.identities))) > 1:
        raise ValueError(f"one round cannot take the cohorts of two samplers. {remedy}")
    if len(numbers := np.unique(_joined(marks.numbers))) > 1:
        raise ValueError(f"one round cannot take cohorts {numbers[0]} and {numbers[1]}. {remedy}")
    if not len(numbers):
        return np.asarray(last + 1, np.int32)
    if (number := numbers[0]) <= last:
        raise ValueError(
            f"this state has already taken cohort {last}, and cohort {number} may repeat an "
            f"earlier one, which would make ε false. {remedy}"
        )
    if (number - rounds_taken) % marks.groups:
        raise ValueError(
            f"cohort {number} in round {rounds_taken} would break the separation that ε rests on. "
            f"{remedy}"
        )
    return np.asarray(number, np.int32)


def _joined(arrays: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *map(np.ravel, arrays)])


def _has_steps(cohort: Cohort) -> Any:
    library = jax.numpy if isinstance(cohort.step_mask, jax.core.Tracer) else np
    return library.asarray(cohort.step_mask).any(axis=1)


def _is_readable(*arrays: Any) -> bool:
    """An array that is spread over several processes is not."""
    placed = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    return all(x is not None for x in arrays) and all(x.is_fully_addressable for x in placed)
