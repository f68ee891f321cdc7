"""Fills in what a user leaves open of a mechanism: its sampling, separation and matrix."""

import dataclasses
import functools
import math

from fl_jax.checks import require_choice, require_cohort, require_count
from fl_jax.privacy.accounting.calibration import calibrate
from fl_jax.privacy.accounting.correlation import NOISES, Correlation
from fl_jax.privacy.accounting.mechanism import (
    MOST_ROUNDS,
    Mechanism,
    PrivacyParameters,
    require_accountable_pair,
    require_schedule,
)

# More would cost a copy of the weights each, for little.
_MOST_CHOSEN_BANDS = 32


def designed(
    population: int,
    cohort_size: int,
    rounds: int,
    *,
    sampling: str,
    noise: str = "independent",
    separation: int | None = None,
    target: tuple[float, float] | None = None,
    bits: int | None = None,
) -> PrivacyParameters:
    """The privacy parameters of a run, but for its bound and its amount of noise.

    Args:
      separation: By default, the largest possible for separated cohorts, and for banded noise the
        best for `target`.
      target: (ε, δ).
      bits: Of Skellam noise.
    """
    require_choice("noise", noise, NOISES)
    require_cohort(population, cohort_size)
    require_count("rounds", rounds, most=None if noise == "independent" else MOST_ROUNDS)
    plain = Correlation(noise, bits=bits)
    require_accountable_pair(plain, sampling, separation=1)
    if separation is None and sampling == "separated":
        separation = population // cohort_size
    elif separation is None and noise == "banded":
        if target is None:
            raise ValueError("banded noise needs a separation, or a target epsilon to choose one")
        separation = _best_bands(population, cohort_size, rounds, *target)
    separation = 1 if separation is None else separation
    require_schedule(population, cohort_size, sampling, separation)
    parameters = PrivacyParameters(population, cohort_size, sampling, None, 0.0, separation)
    if noise in ("independent", "skellam"):
        return dataclasses.replace(parameters, correlation=plain)
    from fl_jax.privacy.accounting import factorization  # Slow to import.

    best = factorization.best_blt if noise == "blt" else factorization.best_banded
    return dataclasses.replace(parameters, correlation=best(rounds, separation))


@functools.cache
def _best_bands(
    population: int, cohort_size: int, rounds: int, epsilon: float, delta: float
) -> int:
    """More bands cancel more noise, and leave less amplification. One band is independent noise."""
    from fl_jax.privacy.accounting.factorization import running_sum_error, square_root_bands

    def error(bands: int) -> float:
        def mechanisms(z: float) -> list[Mechanism]:
            return [Mechanism(population, cohort_size, z, rounds, separation=bands)]

        z = calibrate(mechanisms, epsilon, delta).noise_multiplier
        return z * running_sum_error(square_root_bands(bands), rounds)

    most = min(population // cohort_size, rounds, _MOST_CHOSEN_BANDS)
    powers = (2**power for power in range(int(math.log2(most)) + 1))
    return min(sorted({*powers, most}), key=error)
