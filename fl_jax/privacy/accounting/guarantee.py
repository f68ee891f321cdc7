"""ε from the noise, or the noise from ε."""

import dataclasses
import logging

from fl_jax.checks import require_positive
from fl_jax.privacy.accounting.accountant import Guarantee, account
from fl_jax.privacy.accounting.calibration import calibrate
from fl_jax.privacy.accounting.design import designed
from fl_jax.privacy.accounting.mechanism import Mechanism, PrivacyParameters, usual_sampling

log = logging.getLogger(__name__)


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

    def mechanisms(z: float) -> list[Mechanism]:
        return [dataclasses.replace(parameters, noise_multiplier=z).mechanism(rounds)]

    if sigma is not None:
        require_positive("sigma", sigma)
        noise_multiplier = sigma * parameters.cohort_size
    if epsilon is not None:
        found = calibrate(mechanisms, epsilon, delta, accountant)
    else:
        found = account(mechanisms(noise_multiplier or 0), delta, accountant)
    warn_of_large_delta(delta, parameters.population)
    return found


def warn_of_large_delta(delta: float, population: int) -> None:
    if delta >= 1 / population:
        log.warning(
            "δ = %g is not below 1/K = %.3g: even publishing a random client's data meets it.",
            delta,
            1 / population,
        )
