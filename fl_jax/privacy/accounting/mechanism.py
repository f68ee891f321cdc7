"""What an accountant is told."""

import dataclasses
from typing import Any, Self

from fl_jax.checks import require_choice, require_cohort, require_count, require_positive
from fl_jax.errors import UsageError
from fl_jax.privacy.accounting.correlation import INDEPENDENT, Correlation

SAMPLINGS = ("poisson", "fixed", "separated")
LEAST_NOISE, MOST_NOISE = 1e-6, 1e6
MOST_ROUNDS = 10**7


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """Rounds of Gaussian noise on the sums of sampled cohorts.

    Attributes:
      separation: b. No user takes part sooner than b rounds after their last.
      trials: It is the best of a random search, with so many such trainings on average.
    """

    population: int
    cohort_size: int
    noise_multiplier: float
    rounds: int
    sampling: str = "poisson"
    separation: int = 1
    correlation: Correlation = INDEPENDENT
    trials: float | None = None

    def __post_init__(self) -> None:
        require_schedule(self.population, self.cohort_size, self.sampling, self.separation)
        require_count("rounds", self.rounds, most=MOST_ROUNDS)
        require_positive("noise_multiplier", self.noise_multiplier)
        require_accountable_pair(self.correlation, self.sampling, self.separation)
        if self.noise_multiplier < LEAST_NOISE:
            raise UsageError(f"noise_multiplier cannot be below {LEAST_NOISE:g}")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**_with_correlation(fields))


@dataclasses.dataclass(frozen=True)
class PrivacyParameters:
    """The numbers of a privacy plan: one round, as a ledger records it.

    Attributes:
      bound: C, its first value if it adapts, or None without clipping.
      noise_multiplier: z. 0 is no noise.
    """

    population: int
    cohort_size: int
    sampling: str
    bound: float | None
    noise_multiplier: float
    separation: int = 1
    correlation: Correlation = INDEPENDENT

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**_with_correlation(fields))

    @property
    def sigma(self) -> float:
        """The paper's σ_DP = z/S."""
        return self.noise_multiplier / self.cohort_size

    def mechanism(self, rounds: int) -> Mechanism:
        return Mechanism(
            self.population,
            self.cohort_size,
            self.noise_multiplier,
            rounds,
            self.sampling,
            self.separation,
            self.correlation,
        )


def delta_within(population: int, most: float) -> float:
    """`most`, or the largest power of ten below 1/K if that is lower.

    >>> delta_within(9_999, 1e-4), delta_within(10_000, 1e-4)
    (0.0001, 1e-05)
    """
    return min(most, float(f"1e-{len(str(population))}"))


def usual_sampling(noise: str, separation: int | None = None) -> str:
    """The one that goes with that kind of noise, where a user names none.

    Skellam noise is there to stop the server, from which no sampling is hidden.
    """
    is_separated = noise in ("blt", "skellam") or (noise != "banded" and separation is not None)
    return "separated" if is_separated else "poisson"


def adjacency(sampling: str, separation: int) -> str:
    """A separation rests on each user's number, which removing another user would shift."""
    if sampling == "separated" or separation > 1:
        return "zero-out"
    return "replace-one" if sampling == "fixed" else "add-remove"


def can_compose(sampling: str, other: str) -> bool:
    """A guarantee for Poisson cohorts holds under zero-out adjacency too."""
    return (sampling == "fixed") == (other == "fixed")


def require_schedule(population: int, cohort_size: int, sampling: str, separation: int) -> None:
    require_cohort(population, cohort_size)
    require_choice("sampling", sampling, SAMPLINGS)
    require_count("separation", separation)
    if sampling == "fixed" and separation > 1:
        raise ValueError("sampling=fixed keeps no separation: use sampling=separated")
    if separation * cohort_size > population:
        raise ValueError(
            f"a separation of {separation:,} with a cohort_size of {cohort_size:,} needs "
            f"{separation * cohort_size:,} clients, and the population is {population:,}: lower "
            f"cohort_size, or the separation to {population // cohort_size:,}"
        )


def require_accountable_pair(correlation: Correlation, sampling: str, separation: int) -> None:
    if correlation.kind == "blt" and sampling != "separated":
        raise ValueError(
            f"blt noise has no known ε with sampling={sampling}: use sampling=separated"
        )
    if correlation.kind == "banded" and sampling == "fixed":
        raise ValueError("banded noise has no known ε with sampling=fixed: use sampling=poisson")
    if (bands := len(correlation.bands)) > separation:
        raise ValueError(
            f"noise with {bands} bands needs a separation of {bands} or more; got {separation}"
        )


def _with_correlation(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"correlation": Correlation(**fields["correlation"])}
