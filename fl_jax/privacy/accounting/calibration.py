"""Fills in what a user leaves open of a mechanism: its separation, its matrix, its noise or ε."""

import functools
import math
from collections.abc import Callable, Sequence

from fl_jax.checks import require_choice, require_cohort, require_count, require_positive
from fl_jax.privacy.accounting.accountant import Guarantee, account, epsilon_of
from fl_jax.privacy.accounting.mechanism import (
    LEAST_NOISE,
    MOST_NOISE,
    MOST_ROUNDS,
    NOISES,
    Correlation,
    Mechanism,
    PrivacyParameters,
    require_accountable_pair,
    require_schedule,
    usual_sampling,
    warn_of_large_delta,
)

# More would cost a copy of the weights each, for little.
_MOST_CHOSEN_BANDS = 32
_TOLERANCE = 0.003


def privacy_guarantee(
    *,
    population: int,
    cohort_size: int,
    rounds: int,
    delta: float,
    noise_multiplier: float | None = None,
    sigma: float | None = None,
    epsilon: float | None = None,
    sampling: str = "auto",
    accountant: str = "pld",
    noise: str = "independent",
    separation: int | None = None,
    bits: int | None = None,
) -> Guarantee:
    """The guarantee of `rounds` rounds, given exactly one of the three ways to state the noise.

    Examples:
      >>> setting = dict(population=10_000, cohort_size=100, rounds=1000, delta=1e-5)
      >>> round(privacy_guarantee(**setting, noise_multiplier=1.0).epsilon, 2)
      1.83
      >>> round(privacy_guarantee(**setting, epsilon=1.83).noise_multiplier, 2)
      1.0

    Args:
      noise_multiplier: z, the noise on a cohort's sum over the clipping bound.
      sigma: The paper's σ_DP = z/S.
      epsilon: A target. The result has enough noise to meet it, and lies within 1% of it.
      sampling: "poisson", "fixed" or "separated", which is the default for BLT and Skellam noise.
      accountant: "pld", which falls back to RDP where it must, or "rdp".
      noise: "independent" or "skellam"; or "blt" or "banded", with the best matrix for the rounds.
      separation: The least number of rounds between a user's rounds, and the number of bands. The
        default is K/S for separated cohorts, and for banded noise the best for `epsilon`.
      bits: Of the sum under Skellam noise. The default is 16.
    """
    if [noise_multiplier, sigma, epsilon].count(None) != 2:
        raise ValueError("give exactly one of noise_multiplier, sigma and epsilon")
    parameters = designed(
        population,
        cohort_size,
        rounds,
        sampling=usual_sampling(noise) if sampling == "auto" else sampling,
        noise=noise,
        separation=separation,
        target=None if epsilon is None else (epsilon, delta),
        bits=bits,
    )
    return guarantee_of(parameters, rounds, delta, accountant, noise_multiplier, sigma, epsilon)


def guarantee_of(
    parameters: PrivacyParameters,
    rounds: int,
    delta: float,
    accountant: str,
    noise_multiplier: float | None = None,
    sigma: float | None = None,
    epsilon: float | None = None,
) -> Guarantee:
    """With the matrix of `parameters`, and the amount of noise that one of the last three gives."""
    if sigma is not None:
        require_positive("sigma", sigma)
        noise_multiplier = sigma * parameters.cohort_size
    if epsilon is not None:
        found = calibrate(parameters, rounds, epsilon, delta, accountant)
    else:
        found = account([parameters.mechanism(rounds, noise_multiplier or 0)], delta, accountant)
    warn_of_large_delta(delta, parameters.population)
    return found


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
    correlation = Correlation(noise, bits=bits)
    require_accountable_pair(correlation, sampling, separation=1)
    if separation is None and sampling == "separated":
        separation = population // cohort_size
    elif separation is None and noise == "banded":
        if target is None:
            raise ValueError("banded noise needs a separation, or a target epsilon to choose one")
        separation = _best_bands(population, cohort_size, rounds, *target)
    separation = 1 if separation is None else separation
    require_schedule(population, cohort_size, sampling, separation)
    if noise in ("blt", "banded"):
        from fl_jax.privacy.accounting.factorization import best_banded, best_blt  # Slow to import.

        correlation = (best_blt if noise == "blt" else best_banded)(rounds, separation)
    return PrivacyParameters(population, cohort_size, sampling, None, 0.0, separation, correlation)


@functools.cache
def _best_bands(
    population: int, cohort_size: int, rounds: int, epsilon: float, delta: float
) -> int:
    """More bands cancel more noise, and leave less amplification. One band is independent noise."""
    from fl_jax.privacy.accounting.factorization import running_sum_error, square_root_bands

    def error(bands: int) -> float:
        parameters = PrivacyParameters(population, cohort_size, "poisson", None, 0.0, bands)
        z = calibrate(parameters, rounds, epsilon, delta).noise_multiplier
        return z * running_sum_error(square_root_bands(bands), rounds)

    most = min(population // cohort_size, rounds, _MOST_CHOSEN_BANDS)
    powers = (2**power for power in range(int(math.log2(most)) + 1))
    return min(sorted({*powers, most}), key=error)


def calibrate(
    parameters: PrivacyParameters,
    rounds: int,
    epsilon: float,
    delta: float,
    accountant: str = "pld",
    inherited: Sequence[Mechanism] = (),
) -> Guarantee:
    """The guarantee of about the least noise that keeps `inherited` and these rounds within ε."""

    def mechanisms(z: float) -> list[Mechanism]:
        return [*inherited, parameters.mechanism(rounds, z)]

    z = least_within(
        lambda z: epsilon_of(mechanisms(z), delta, accountant)[0], epsilon, LEAST_NOISE, MOST_NOISE
    )
    found = account(mechanisms(z), delta, accountant)
    if found.epsilon > epsilon:
        raise ValueError(
            f"epsilon={epsilon:g} is unreachable: however much noise is added, ε stays at "
            f"{found.epsilon:.3g} or more ({found.accountant.upper()} accountant, δ = {delta:g})"
        )
    return found


def least_within(
    epsilon_at: Callable[[float], float], epsilon: float, low: float, high: float
) -> float:
    """About the least x in [low, high] whose ε is within the target, or else `high`.

    ε must fall as x grows. The result is always a point that was computed, never an estimate, and
    the search ends once its ε is within 0.3% of the target.
    """
    require_positive("epsilon", epsilon)
    high_epsilon, low_epsilon = epsilon_at(high), math.inf
    aim = epsilon * (1 - _TOLERANCE / 2)
    while high_epsilon < epsilon * (1 - _TOLERANCE) and high > low * (1 + 1e-6):
        # ε is close to a power of x, so interpolate in logarithms once both ends have one.
        share = 0.5
        if high_epsilon > 0 and low_epsilon < 10 * high_epsilon:
            share = math.log(low_epsilon / aim) / math.log(low_epsilon / high_epsilon)
        middle = low * (high / low) ** min(max(share, 0.1), 0.9)
        if (found := epsilon_at(middle)) <= epsilon:
            high, high_epsilon = middle, found
        else:
            low, low_epsilon = middle, found
    return high
