"""Refuses cohorts with which a private round's ε would be false."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from fl_jax.errors import UsageError
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.noise_keys import on_host
from fl_jax.federated.server import ServerState
from fl_jax.privacy.noise import Noise, correlation_of
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.sampling import CohortSampler

_NUMBER = jax.ShapeDtypeStruct((), np.int32)


class Reporting(NamedTuple):
    """Among a round's waves: how many clients report, with those who have nothing to train on."""

    clients: int


@dataclasses.dataclass
class Draws:
    """Where the cohort of one round, or each of its waves, came from.

    Attributes:
      reporting: If the round `counts` its clients: their number by the sampler, where that is
        known. Each adds a share of the noise, so the count must not follow their data.
    """

    plan: PrivacyPlan | None
    cohort_size: float
    noise: Noise | None
    remembers: bool
    counts: bool
    reporting: np.int32 | None = None
    _numbers: list[Array] = dataclasses.field(default_factory=list)
    _groups: int = 1

    @property
    def is_noisy(self) -> bool:
        return self.noise is not None

    def admitted(self, waves: Iterable[Cohort | AnyWave | Reporting]) -> Iterator[Cohort | AnyWave]:
        for wave in waves:
            if not isinstance(wave, Reporting):
                yield self.admit(wave)
            elif self.counts:
                self.reporting = np.int32(wave.clients)

    def admit(self, cohort: Cohort | AnyWave) -> Cohort | AnyWave:
        """Refuses a cohort that is known not to be the plan's, or not to consist of people."""
        if not isinstance(cohort, Cohort):
            return cohort
        if self.is_noisy and cohort.doubt:
            raise ValueError(f"no ε would cover a person: {cohort.doubt}")
        if cohort.drawn_by is not None:
            self._check_sampler(cohort.drawn_by)
        if self.counts and cohort.reporting is not None:
            self.reporting = cohort.reporting[0]
        if self.is_noisy and cohort.drawn_for is not None:
            self._numbers.append(cohort.drawn_for)
            if sampler := self.plan.sampler() if self.plan else cohort.drawn_by:
                self._groups = sampler.groups
        return cohort

    def recorded_in(self, state: ServerState) -> ServerState:
        """`state` with the number of the admitted cohort. It must be a new one."""
        if not self._numbers:
            return state
        # A state that was put together by hand has taken one cohort in each of its rounds.
        last = state.round - 1 if state.last_cohort is None else state.last_cohort
        check = functools.partial(_new_number, self._groups)
        number = on_host(check, _NUMBER, self._numbers, last, state.round)
        return state if state.last_cohort is None else state._replace(last_cohort=number)

    def _check_sampler(self, sampler: CohortSampler) -> None:
        if self.plan is not None and _design(sampler) != _design(self.plan.sampler()):
            raise ValueError(
                f"this cohort was drawn by {type(sampler).__name__}({sampler.population}, "
                f"{sampler.cohort_size}, sampling={sampler.sampling!r}, "
                f"separation={sampler.separation}, drop_out={sampler.drop_out}), which the plan "
                "does not account for: use plan.sampler(seed)"
            )
        if self.plan is not None and self.is_noisy and not sampler.is_secret:
            raise ValueError(
                "anyone can repeat this cohort's draw from its seed, and the plan's ε counts on "
                "secret cohorts: use plan.sampler(seed)"
            )
        if self.is_noisy and self.remembers:
            require_accountable_memory(sampler, self.noise)
        if self.is_noisy and sampler.cohort_size != self.cohort_size:
            warnings.warn(
                f"The sampler draws {sampler.cohort_size} clients and the round divides by "
                f"{self.cohort_size}, so the sampler's σ_DP is not the round's. A PrivacyPlan sets "
                "both.",
                stacklevel=4,
            )


def require_accountable_memory(sampler: CohortSampler, noise: Noise | None) -> None:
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


def _design(sampler: CohortSampler) -> tuple[object, ...]:
    sizes = (sampler.population, sampler.cohort_size, sampler.groups)
    return type(sampler), *sizes, sampler.sampling, sampler.drop_out


def _new_number(
    groups: int, drawn_for: list[np.ndarray], last: np.ndarray, rounds_taken: np.ndarray
) -> np.ndarray:
    numbers = np.unique(np.concatenate([np.ravel(x) for x in drawn_for]))
    remedy = "Draw each round's cohort anew, for `int(state.round)`"
    if len(numbers) > 1:
        raise ValueError(f"one round cannot take cohorts {numbers[0]} and {numbers[1]}. {remedy}")
    number = numbers[0] if len(numbers) else last + 1
    if number <= last:
        raise ValueError(
            f"this state has already taken cohort {last}, and cohort {number} may repeat an "
            f"earlier one, which would make ε false. {remedy}"
        )
    if (number - rounds_taken) % groups:
        raise ValueError(
            f"cohort {number} in round {rounds_taken} would break the separation that ε rests on. "
            f"{remedy}"
        )
    return np.asarray(number, np.int32)
