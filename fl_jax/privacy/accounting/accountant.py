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
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.optimize import brentq

from fl_jax.checks import require_choice, require_delta
from fl_jax.privacy.accounting import trade_off
from fl_jax.privacy.accounting.mechanism import (
    Gaussians,
    Mechanism,
    adjacency,
    against_server,
    as_gaussians,
    can_compose,
)
from fl_jax.privacy.accounting.renyi import ORDERS, divergences, rdp_epsilon
from fl_jax.privacy.accounting.statement import RAREST_ERROR

ACCOUNTANTS = ("pld", "rdp")
# The fields of a `Guarantee` that say what is guaranteed. The others describe the mechanism.
GUARANTEED = ("epsilon", "delta", "accountant", "rho", "server_epsilon", "mu", "best_attack_tpr")

_MOST_GRID_POINTS = 50_000
_LARGEST_PLD_EPSILON = 1e6
# The best attack is read from δ at so many ε, up to the ε of this δ.
_PROFILE_POINTS, _PROFILE_DELTA, _LARGEST_PROFILE_EPSILON = 200, 1e-7, 100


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
      mu: The μ of Gaussian DP, where that curve fits. An attack with a false-positive rate of f
        has a true-positive rate of at most Φ(Φ⁻¹(f) + μ). With sampled cohorts, that holds while
        neither kind of error is rarer than 1 in 15,000.
      best_attack_tpr: No attack with 1% of false positives has a higher true-positive rate.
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
    mu: float | None = None
    best_attack_tpr: float | None = None


def account(mechanisms: Sequence[Mechanism], delta: float, accountant: str = "pld") -> Guarantee:
    """Upper bounds for all the mechanisms together, labelled with the last one's noise."""
    epsilon, accountant = epsilon_of(mechanisms, delta, accountant)
    last, parts = mechanisms[-1], _parts(mechanisms)
    adjacencies = {adjacency(m.sampling, m.separation) for m in mechanisms}
    with quiet():
        mu, tpr = _best_attack(parts)
        server_epsilon = _server_epsilon(mechanisms, delta)
    return Guarantee(
        epsilon=epsilon,
        delta=float(delta),
        noise_multiplier=float(last.noise_multiplier),
        sigma=float(last.noise_multiplier / last.cohort_size),
        sampling=last.sampling,
        adjacency="zero-out" if "zero-out" in adjacencies else adjacencies.pop(),
        accountant=accountant,
        noise=last.correlation.kind,
        separation=int(last.separation),
        rho=_rho(parts),
        server_epsilon=server_epsilon,
        mu=mu,
        best_attack_tpr=tpr,
    )


def epsilon_of(
    mechanisms: Sequence[Mechanism], delta: float, accountant: str = "pld"
) -> tuple[float, str]:
    """The ε of `account`, and the accountant that gave it. A search needs no more.

    PLD is the tighter one. Where it does not apply, would be too costly or comes out larger, RDP
    answers instead.
    """
    require_choice("accountant", accountant, ACCOUNTANTS)
    require_delta("delta", delta)
    parts = _parts(mechanisms)
    with quiet():
        epsilon = float(rdp_epsilon(parts, delta))
        if accountant == "rdp" or epsilon == 0:
            return epsilon, accountant
        tighter = float(_pld_epsilon(parts, delta, epsilon))
    return (tighter, "pld") if tighter <= epsilon else (epsilon, "rdp")


def _best_attack(parts: Sequence[Gaussians]) -> trade_off.BestAttack:
    if (rho := _rho(parts)) is not None:
        return trade_off.against_gaussian(math.sqrt(2 * rho))
    largest = rdp_epsilon(parts, _PROFILE_DELTA)
    has_pld = not any(x.least_sensitivity or x.is_fixed_size or x.trials for x in parts)
    if not (has_pld and 0 < largest < _LARGEST_PROFILE_EPSILON):
        return trade_off.against_divergences(ORDERS, divergences(parts))
    # Past this, an ε says nothing of errors that are no rarer than the rarest.
    epsilons = np.linspace(0, min(largest, -math.log(RAREST_ERROR)), _PROFILE_POINTS)
    deltas = _composed_pld(parts, largest).get_delta_for_epsilon(epsilons)
    return trade_off.against_profile(epsilons, np.asarray(deltas))


def _server_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float | None:
    # A server sees every trial of a search.
    if not all(x.correlation.bits and not x.trials for x in mechanisms):
        return None
    return float(rdp_epsilon(list(map(against_server, mechanisms)), delta))


def _parts(mechanisms: Sequence[Mechanism]) -> list[Gaussians]:
    """Like ones are merged: a study composes hundreds of mechanisms, of a few kinds."""
    if not all(can_compose(each.sampling, mechanisms[-1].sampling) for each in mechanisms):
        raise ValueError("fixed-size cohorts differ from others in adjacency, and do not compose")
    times = collections.Counter[Gaussians]()
    for part in (as_gaussians(x) for x in mechanisms if not x.trials):
        times[part._replace(times=1)] += part.times
    searches = [as_gaussians(x)._replace(trials=x.trials) for x in mechanisms if x.trials]
    return [one._replace(times=count) for one, count in times.items()] + searches


def _rho(parts: Sequence[Gaussians]) -> float | None:
    if any(part.rate < 1 or part.least_sensitivity or part.trials for part in parts):
        return None
    return float(sum(part.times / (2 * part.noise**2) for part in parts))


def _pld_epsilon(parts: Sequence[Gaussians], delta: float, upper_bound: float) -> float:
    """Infinite where PLD gives no figure that can be trusted."""
    if any(part.least_sensitivity or part.trials for part in parts):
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
    composed = _composed_pld(parts, upper_bound)

    # The library's own inverse takes exp(-ε), which underflows near ε = 700.
    def excess(epsilon: float) -> float:
        return composed.get_delta_for_epsilon(epsilon) - delta

    if excess(upper_bound) > 0:
        return math.inf
    tolerance = 1e-9 * upper_bound
    return 0.0 if excess(0) <= 0 else brentq(excess, 0, upper_bound, xtol=tolerance) + 2 * tolerance


def _composed_pld(parts: Sequence[Gaussians], upper_bound: float) -> pld.PrivacyLossDistribution:
    grid = _grid(parts, upper_bound)
    each = (_one_round(part.noise, part.rate, grid).self_compose(part.times) for part in parts)
    return functools.reduce(pld.PrivacyLossDistribution.compose, each)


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
def quiet() -> Iterator[None]:
    """No user can act on the libraries' warnings, of orders left out or of singular matrices."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        logger.setLevel(level)
