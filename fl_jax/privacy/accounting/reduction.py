"""Every mechanism as independent Gaussians, which dp-accounting knows. See docs/privacy.md."""

import math
from typing import NamedTuple

from fl_jax.privacy.accounting.mechanism import MOST_NOISE, Mechanism


class Gaussians(NamedTuple):
    """`times` sums of sensitivity 1, each of a sample of `cohort_size` out of `population`.

    With `least_sensitivity`, their noise is Skellam's, which is close to a Gaussian. With
    `trials`, they are the best of a random search.
    """

    noise: float
    times: int
    cohort_size: int = 1
    population: int = 1
    is_fixed_size: bool = False
    least_sensitivity: float | None = None
    trials: float | None = None

    @property
    def rate(self) -> float:
        return self.cohort_size / self.population


def as_gaussians(mechanism: Mechanism) -> Gaussians:
    """They are no more private than the mechanism."""
    # Counting less noise than there is errs on the safe side, and keeps the sums in range.
    noise = min(float(mechanism.noise_multiplier), MOST_NOISE)
    population, rounds, separation = mechanism.population, mechanism.rounds, mechanism.separation
    if mechanism.correlation.bits:
        known = against_server(mechanism)
        if mechanism.sampling != "poisson":
            return known
        return known._replace(cohort_size=separation * mechanism.cohort_size, population=population)
    if mechanism.sampling == "fixed":  # Replacing a client can move the sum by 2C.
        return Gaussians(noise / 2, rounds, mechanism.cohort_size, population, True)
    if mechanism.correlation.decays:
        from fl_jax.privacy.accounting.factorization import sensitivity  # Slow to import.

        return Gaussians(noise / sensitivity(mechanism.correlation, rounds, separation), times=1)

    # A user's columns of a banded matrix do not overlap, so each turn is a Gaussian of its own.
    turns = math.ceil(rounds / separation)
    if mechanism.sampling == "separated":
        return Gaussians(noise / math.sqrt(turns), times=1)
    return Gaussians(noise, turns, separation * mechanism.cohort_size, population)


def against_server(mechanism: Mechanism) -> Gaussians:
    """Of Skellam noise. The server knows who took part, so every turn counts in full."""
    noise = min(float(mechanism.noise_multiplier), MOST_NOISE)
    return Gaussians(
        noise / 2 if mechanism.sampling == "fixed" else noise,
        times=math.ceil(mechanism.rounds / mechanism.separation),
        least_sensitivity=mechanism.correlation.least_sensitivity,
    )
