"""The (ε, δ) of a training run, from dp-accounting."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator

import dp_accounting
import numpy as np
from dp_accounting import pld, rdp

from fl_jax.privacy.checks import require_choice, require_cohort, require_count, require_positive

ADJACENCY = {"poisson": "add-remove", "fixed": "replace-one"}
ACCOUNTANTS = ("pld", "rdp")

_MOST_ROUNDS = 10**7
_MOST_GRID_POINTS = 200_000


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """User-level (ε, δ)-differential privacy, with what it assumes.

    Attributes:
      noise_multiplier: z. The noise on a cohort's sum has standard deviation zC.
      sigma: The paper's σ_DP = z/S.
      sampling: "poisson" or "fixed".
      adjacency: Two populations are neighbours if one client is added or removed ("add-remove"),
        or swapped for another ("replace-one").
      accountant: The one that gave ε: "pld" or "rdp".
    """

    epsilon: float
    delta: float
    noise_multiplier: float
    sigma: float
    sampling: str
    adjacency: str
    accountant: str


def privacy_guarantee(
    *,
    population: int,
    cohort_size: int,
    rounds: int,
    delta: float,
    noise_multiplier: float,
    sampling: str = "poisson",
    accountant: str = "pld",
) -> Guarantee:
    """An upper bound on ε for `rounds` rounds.

    PLD is the tighter accountant. Where it does not apply, would be too costly or comes out
    larger, RDP answers instead, and the result says so.

    >>> found = privacy_guarantee(
    ...     population=10_000, cohort_size=100, rounds=1000, delta=1e-5, noise_multiplier=1.0)
    >>> round(found.epsilon, 2), found.accountant
    (1.83, 'pld')
    """
    require_cohort(population, cohort_size)
    require_count("rounds", rounds, least=0)
    require_positive("noise_multiplier", noise_multiplier)
    require_choice("sampling", sampling, ADJACENCY)
    require_choice("accountant", accountant, ACCOUNTANTS)
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie between 0 and 1; got {delta}")
    if rounds > _MOST_ROUNDS:
        raise ValueError(f"rounds cannot exceed {_MOST_ROUNDS:,}; got {rounds:,}")
    one_round = _Round(int(population), int(cohort_size), float(noise_multiplier), sampling)
    epsilon = _rdp_epsilon(one_round, int(rounds), delta) if rounds else 0.0
    if accountant == "pld" and epsilon > 0:
        tighter = _pld_epsilon(one_round, int(rounds), delta, epsilon)
        epsilon, accountant = min((tighter, "pld"), (epsilon, "rdp"))
    return Guarantee(
        epsilon=float(epsilon),
        delta=delta,
        noise_multiplier=one_round.noise_multiplier,
        sigma=one_round.noise_multiplier / cohort_size,
        sampling=sampling,
        adjacency=ADJACENCY[sampling],
        accountant=accountant,
    )


@dataclasses.dataclass(frozen=True)
class _Round:
    population: int
    cohort_size: int
    noise_multiplier: float
    sampling: str

    @property
    def rate(self) -> float:
        return self.cohort_size / self.population

    @property
    def unit_noise(self) -> float:
        """The noise over the sum's sensitivity, which is 2C where a client can be replaced."""
        return self.noise_multiplier / (2 if self.sampling == "fixed" else 1)


def _rdp_epsilon(one_round: _Round, rounds: int, delta: float) -> float:
    orders, divergences = _renyi_divergences(one_round)
    return float(rdp.compute_epsilon(orders, rounds * divergences, delta)[0])


@functools.lru_cache(maxsize=8)
def _renyi_divergences(one_round: _Round) -> tuple[np.ndarray, np.ndarray]:
    gaussian = dp_accounting.GaussianDpEvent(one_round.unit_noise)
    if one_round.sampling == "poisson":
        relation = dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE
        event = dp_accounting.PoissonSampledDpEvent(one_round.rate, gaussian)
    else:
        relation = dp_accounting.NeighboringRelation.REPLACE_ONE
        event = dp_accounting.SampledWithoutReplacementDpEvent(
            one_round.population, one_round.cohort_size, gaussian
        )
    with _quiet():
        accountant = rdp.RdpAccountant(neighboring_relation=relation).compose(event)
    # Rounding can take a tiny divergence to zero or below, which the library reads as ε = 0.
    divergences = np.where(accountant.rdp > 0, accountant.rdp, np.inf)
    # Sampling never makes a round less private than it is with every client.
    unsampled = accountant.orders / (2 * one_round.unit_noise**2)
    return accountant.orders, np.minimum(divergences, unsampled)


def _pld_epsilon(one_round: _Round, rounds: int, delta: float, upper_bound: float) -> float:
    """Infinite where PLD gives no figure that can be trusted."""
    noise, rate = one_round.unit_noise, one_round.rate
    if rate == 1:
        # Gaussians compose to one Gaussian, whose ε has a closed form.
        with _quiet():
            return dp_accounting.get_epsilon_gaussian(noise / math.sqrt(rounds), delta)
    # The library has no PLD for fixed-size cohorts; its FFT's rounding error would rival a tiny
    # δ; and exp(-ε) underflows near ε = 700.
    if one_round.sampling == "fixed" or delta < max(1e-12, rounds * 1e-15) or upper_bound > 500:
        return math.inf
    # A grid errs on the safe side, by little if it resolves both ε and one round's typical loss.
    typical_loss = rate * math.sqrt(math.expm1(min(noise**-2, 50)))
    widest_loss = math.log1p(rate * math.exp(min(10 / noise + noise**-2 / 2, 700))) + 2 * rate
    grid = max(
        min(upper_bound / 1000, typical_loss / 10),
        max(widest_loss, upper_bound) / _MOST_GRID_POINTS,
    )
    composed = _loss_distribution(one_round, 2 ** math.floor(math.log2(grid))).self_compose(rounds)
    return float(composed.get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=8)
def _loss_distribution(
    one_round: _Round, grid: float
) -> pld.privacy_loss_distribution.PrivacyLossDistribution:
    return pld.privacy_loss_distribution.from_gaussian_mechanism(
        one_round.unit_noise, sampling_prob=one_round.rate, value_discretization_interval=grid
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the library's warnings about orders that it leaves out, which only loosens ε."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        logger.setLevel(level)
