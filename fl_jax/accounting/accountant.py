"""The (ε, δ) of training, from dp-accounting."""

import collections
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

from fl_jax.accounting import skellam
from fl_jax.accounting.mechanism import Mechanism, adjacency, can_compose
from fl_jax.accounting.reduction import Gaussians, against_server, as_gaussians
from fl_jax.checks import require_choice, require_delta

ACCOUNTANTS = ("pld", "rdp")

_MOST_GRID_POINTS = 50_000
_LARGEST_PLD_EPSILON = 1e6


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """User-level (ε, δ)-differential privacy, with what it assumes.

    Attributes:
      noise_multiplier: z. The noise on a cohort's sum has standard deviation zC, or is made from
        independent noise that has.
      sigma: The paper's σ_DP = z/S.
      sampling: "poisson", "fixed" or "separated".
      adjacency: Two populations are neighbours if one client is added or removed ("add-remove"),
        swapped for another ("replace-one"), or sends nothing in place of its updates ("zero-out").
      accountant: The one that gave ε: "pld" or "rdp".
      noise: "independent", "blt", "banded" or "skellam".
      separation: The least number of rounds from one of a user's rounds to the next.
      rho: The ρ of zero-concentrated DP, where ε owes nothing to sampling.
      server_epsilon: Under secure aggregation, the ε against the server itself. `epsilon` holds
        against everybody else. None where the server is trusted.
    """

    epsilon: float
    delta: float
    noise_multiplier: float
    sigma: float
    sampling: str
    adjacency: str
    accountant: str
    noise: str = "independent"
    separation: int = 1
    rho: float | None = None
    server_epsilon: float | None = None


def account(mechanisms: Sequence[Mechanism], delta: float, accountant: str = "pld") -> Guarantee:
    """An upper bound on the ε of all the mechanisms together, labelled with the last one's noise.

    PLD is the tighter accountant. Where it does not apply, would be too costly or comes out
    larger, RDP answers instead, and the result says so.
    """
    require_choice("accountant", accountant, ACCOUNTANTS)
    require_delta("delta", delta)
    last = mechanisms[-1]
    if not all(can_compose(mechanism.sampling, last.sampling) for mechanism in mechanisms):
        raise ValueError("fixed-size cohorts differ from others in adjacency, and do not compose")
    parts = _merged([as_gaussians(mechanism) for mechanism in mechanisms])
    with _quiet():
        epsilon = _rdp_epsilon(parts, delta)
        if accountant == "pld" and epsilon > 0:
            tighter = _pld_epsilon(parts, delta, epsilon)
            epsilon, accountant = (tighter, "pld") if tighter <= epsilon else (epsilon, "rdp")
    adjacencies = {adjacency(m.sampling, m.separation) for m in mechanisms}
    return Guarantee(
        epsilon=float(epsilon),
        delta=float(delta),
        noise_multiplier=float(last.noise_multiplier),
        sigma=float(last.noise_multiplier / last.cohort_size),
        sampling=last.sampling,
        adjacency="zero-out" if "zero-out" in adjacencies else adjacencies.pop(),
        accountant=accountant,
        noise=last.correlation.kind,
        separation=int(last.separation),
        rho=_rho(parts),
        server_epsilon=_server_epsilon(mechanisms, delta),
    )


def _server_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float | None:
    if not all(mechanism.correlation.bits for mechanism in mechanisms):
        return None
    with _quiet():
        return float(_rdp_epsilon(list(map(against_server, mechanisms)), delta))


def _merged(parts: Sequence[Gaussians]) -> list[Gaussians]:
    """A study composes hundreds of mechanisms, of a few kinds."""
    times = collections.Counter[Gaussians]()
    for part in parts:
        times[part._replace(times=1)] += part.times
    return [one._replace(times=count) for one, count in times.items()]


def _rho(parts: Sequence[Gaussians]) -> float | None:
    if any(part.rate < 1 or part.least_sensitivity for part in parts):
        return None
    return float(sum(part.times / (2 * part.noise**2) for part in parts))


def _rdp_epsilon(parts: Sequence[Gaussians], delta: float) -> float:
    total = sum(part.times * _renyi_divergences(part._replace(times=1)) for part in parts)
    return rdp.compute_epsilon(rdp.RdpAccountant().orders, total, delta)[0]


@functools.lru_cache(maxsize=1024)  # Searches for a noise begin at the same few points.
def _renyi_divergences(one: Gaussians) -> np.ndarray:
    if one.least_sensitivity:
        orders = rdp.RdpAccountant().orders
        return skellam.divergences(one.noise, one.least_sensitivity, one.rate, orders)
    gaussian = dp_accounting.GaussianDpEvent(one.noise)
    if one.is_fixed_size:
        relation = dp_accounting.NeighboringRelation.REPLACE_ONE
        event = dp_accounting.SampledWithoutReplacementDpEvent(
            one.population, one.cohort_size, gaussian
        )
    else:
        relation = dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE
        event = dp_accounting.PoissonSampledDpEvent(one.rate, gaussian)
    accountant = rdp.RdpAccountant(neighboring_relation=relation).compose(event)
    # Rounding can take a tiny divergence to zero or below, which the library reads as ε = 0.
    divergences = np.where(accountant.rdp > 0, accountant.rdp, np.inf)
    # Sampling never makes a round less private than it is with every client.
    return np.minimum(divergences, accountant.orders / (2 * one.noise**2))


def _pld_epsilon(parts: Sequence[Gaussians], delta: float, upper_bound: float) -> float:
    """Infinite where PLD gives no figure that can be trusted."""
    if any(part.least_sensitivity for part in parts):
        return math.inf
    if (rho := _rho(parts)) is not None:
        # Gaussians compose to one Gaussian, whose ε has a closed form.
        return dp_accounting.get_epsilon_gaussian((2 * rho) ** -0.5, delta)
    # The library has no PLD for fixed-size cohorts, and its FFT's rounding rivals a tiny δ.
    least_delta = max(1e-12, 1e-15 * sum(part.times for part in parts))
    if any(part.is_fixed_size for part in parts) or delta < least_delta:
        return math.inf
    if upper_bound > _LARGEST_PLD_EPSILON:
        return math.inf
    grid = _grid(parts, upper_bound)
    each = (_one_round(part.noise, part.rate, grid).self_compose(part.times) for part in parts)
    composed = functools.reduce(pld.PrivacyLossDistribution.compose, each)

    # The library's own inverse takes exp(-ε), which underflows near ε = 700.
    def excess(epsilon: float) -> float:
        return composed.get_delta_for_epsilon(epsilon) - delta

    if excess(upper_bound) > 0:
        return math.inf
    tolerance = 1e-9 * upper_bound
    return 0.0 if excess(0) <= 0 else brentq(excess, 0, upper_bound, xtol=tolerance) + 2 * tolerance


def _grid(parts: Sequence[Gaussians], upper_bound: float) -> float:
    """Any grid errs on the safe side; by little, if it resolves ε and one round's typical loss."""
    fine, span = min(upper_bound / 1000, 0.25), upper_bound / 4
    for part in parts:
        noise, rate = part.noise, part.rate
        fine = min(fine, rate * math.sqrt(math.expm1(min(noise**-2, 50))) / 10)
        # The loss ten standard deviations out, where the library cuts the tails.
        reach = 10 / noise + noise**-2 / 2
        span = max(span, 2 * np.logaddexp(np.log1p(-rate), math.log(rate) + reach))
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
