"""The (ε, δ) of training, from dp-accounting."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence

import dp_accounting
import numpy as np
from dp_accounting import rdp
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.optimize import brentq

from fl_jax.checks import require_choice, require_delta
from fl_jax.privacy.mechanism import ADJACENCY, Mechanism

ACCOUNTANTS = ("pld", "rdp")

_MOST_GRID_POINTS = 50_000
_LARGEST_PLD_EPSILON = 1e6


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


def account(mechanisms: Sequence[Mechanism], delta: float, accountant: str = "pld") -> Guarantee:
    """An upper bound on the ε of all the mechanisms together, labelled with the last one's noise.

    PLD is the tighter accountant. Where it does not apply, would be too costly or comes out
    larger, RDP answers instead, and the result says so.
    """
    require_choice("accountant", accountant, ACCOUNTANTS)
    require_delta("delta", delta)
    last = mechanisms[-1]
    if any(mechanism.sampling != last.sampling for mechanism in mechanisms):
        raise ValueError("Poisson and fixed-size cohorts differ in adjacency, and do not compose")
    with _quiet():
        epsilon = _rdp_epsilon(mechanisms, delta)
        if accountant == "pld" and epsilon > 0:
            tighter = _pld_epsilon(mechanisms, delta, epsilon)
            epsilon, accountant = (tighter, "pld") if tighter <= epsilon else (epsilon, "rdp")
    return Guarantee(
        epsilon=float(epsilon),
        delta=float(delta),
        noise_multiplier=float(last.noise_multiplier),
        sigma=float(last.noise_multiplier / last.cohort_size),
        sampling=last.sampling,
        adjacency=ADJACENCY[last.sampling],
        accountant=accountant,
    )


def _rdp_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    total = sum(m.rounds * _renyi_divergences(dataclasses.replace(m, rounds=1)) for m in mechanisms)
    return rdp.compute_epsilon(rdp.RdpAccountant().orders, total, delta)[0]


@functools.lru_cache(maxsize=8)
def _renyi_divergences(one_round: Mechanism) -> np.ndarray:
    gaussian = dp_accounting.GaussianDpEvent(one_round.unit_noise)
    if one_round.sampling == "poisson":
        relation = dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE
        event = dp_accounting.PoissonSampledDpEvent(one_round.rate, gaussian)
    else:
        relation = dp_accounting.NeighboringRelation.REPLACE_ONE
        event = dp_accounting.SampledWithoutReplacementDpEvent(
            one_round.population, one_round.cohort_size, gaussian
        )
    accountant = rdp.RdpAccountant(neighboring_relation=relation).compose(event)
    # Rounding can take a tiny divergence to zero or below, which the library reads as ε = 0.
    divergences = np.where(accountant.rdp > 0, accountant.rdp, np.inf)
    # Sampling never makes a round less private than it is with every client.
    return np.minimum(divergences, accountant.orders / (2 * one_round.unit_noise**2))


def _pld_epsilon(mechanisms: Sequence[Mechanism], delta: float, upper_bound: float) -> float:
    """Infinite where PLD gives no figure that can be trusted."""
    if all(m.rate == 1 for m in mechanisms):
        # Gaussians compose to one Gaussian, whose ε has a closed form.
        noise = sum(m.rounds / m.unit_noise**2 for m in mechanisms) ** -0.5
        return dp_accounting.get_epsilon_gaussian(noise, delta)
    # The library has no PLD for fixed-size cohorts, and its FFT's rounding rivals a tiny δ.
    least_delta = max(1e-12, 1e-15 * sum(m.rounds for m in mechanisms))
    if mechanisms[0].sampling == "fixed" or delta < least_delta:
        return math.inf
    if upper_bound > _LARGEST_PLD_EPSILON:
        return math.inf
    grid = _grid(mechanisms, upper_bound)
    parts = (_one_round(m.unit_noise, m.rate, grid).self_compose(m.rounds) for m in mechanisms)
    composed = functools.reduce(pld.PrivacyLossDistribution.compose, parts)

    # The library's own inverse takes exp(-ε), which underflows near ε = 700.
    def excess(epsilon: float) -> float:
        return composed.get_delta_for_epsilon(epsilon) - delta

    if excess(upper_bound) > 0:
        return math.inf
    tolerance = 1e-9 * upper_bound
    return 0.0 if excess(0) <= 0 else brentq(excess, 0, upper_bound, xtol=tolerance) + 2 * tolerance


def _grid(mechanisms: Sequence[Mechanism], upper_bound: float) -> float:
    """Any grid errs on the safe side; by little, if it resolves ε and one round's typical loss."""
    fine, span = min(upper_bound / 1000, 0.25), upper_bound / 4
    for m in mechanisms:
        noise = m.unit_noise
        fine = min(fine, m.rate * math.sqrt(math.expm1(min(noise**-2, 50))) / 10)
        # The loss ten standard deviations out, where the library cuts the tails.
        reach = 10 / noise + noise**-2 / 2
        span = max(span, 2 * np.logaddexp(np.log1p(-m.rate), math.log(m.rate) + reach))
    # A power of two, so that nearby requests share one distribution.
    return 2.0 ** math.floor(math.log2(max(fine, span / _MOST_GRID_POINTS)))


@functools.lru_cache(maxsize=8)
def _one_round(noise: float, rate: float, grid: float) -> pld.PrivacyLossDistribution:
    return pld.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=grid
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
