"""Rényi DP: of sampled Gaussians, of Skellam noise, and of a random search over either."""

import functools
import math
from collections.abc import Sequence

import dp_accounting
import numpy as np
from dp_accounting import rdp

# What `RepeatAndSelectDpEvent` runs. That event cannot hold Skellam noise, and this takes any.
from dp_accounting.rdp.rdp_privacy_accountant import _compute_rdp_repeat_and_select
from scipy import optimize, special, stats

from fl_jax.privacy.accounting.mechanism import Gaussians

ORDERS = rdp.RdpAccountant().orders
_LOGARITHMIC = 0  # The distribution of a search's trials, as dp-accounting numbers them.


def rdp_epsilon(parts: Sequence[Gaussians], delta: float) -> float:
    return rdp.compute_epsilon(ORDERS, divergences(parts), delta)[0]


def divergences(parts: Sequence[Gaussians]) -> np.ndarray:
    """Of all the parts together, at `ORDERS`.

    A random search takes a secret number of trainings, and shows only the best, which costs little
    (Papernot and Steinke, arXiv:2110.03620). Its bound stands even where the trials that were drawn
    would compose to less: to choose by their number would give that away.
    """
    total = np.zeros(len(ORDERS))
    for part in parts:
        own = part.times * _of_one_round(part._replace(times=1, trials=None))
        if part.trials:
            own = _compute_rdp_repeat_and_select(ORDERS, own, part.trials, _LOGARITHMIC)
        total += own
    return total


def draw_trials(mean: float, rng: np.random.Generator) -> int:
    """From the logarithmic distribution: most draws are under the mean, and a few far above."""
    p = optimize.brentq(lambda p: stats.logser.mean(p) - mean, 1e-9, 1 - 1e-12, xtol=1e-15)
    return int(rng.logseries(p))


@functools.lru_cache(maxsize=1024)  # Searches for a noise begin at the same few points.
def _of_one_round(one: Gaussians) -> np.ndarray:
    if one.least_sensitivity:
        return skellam_divergences(one.noise, one.least_sensitivity, one.rate, ORDERS)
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
    found = np.where(accountant.rdp > 0, accountant.rdp, np.inf)
    # Sampling never makes a round less private than it is with every client.
    return np.minimum(found, accountant.orders / (2 * one.noise**2))


def skellam_divergence(l1: float, l2: float, variance: float, order: float) -> float:
    """Of one sum, for a whole `order` (Agarwal, Kairouz and Liu, arXiv:2110.04995).

    The sensitivities and the variance are in integer units.

    >>> skellam_divergence(l1=1, l2=1, variance=4, order=2)
    0.390625
    """
    gaussian = order * l2**2 / (2 * variance)
    return gaussian + min(
        ((2 * order - 1) * l2**2 + 6 * l1) / (4 * variance**2), 1.5 * l1 / variance
    )


def skellam_divergences(
    noise: float, least_l2: float, rate: float, orders: np.ndarray
) -> np.ndarray:
    """Of one round with the multiplier `noise`, which a client joins with the chance `rate`.

    The bound falls as the sensitivity grows, so the least one holds for a model of any size. A
    vector of integers has Δ₁ ≤ Δ₂².
    """
    whole = np.unique([1, *np.floor(orders), *np.ceil(orders)]).astype(int)
    every = np.arange(whole[-1] + 1)
    variance = (noise * least_l2) ** 2
    # The logarithm of E(p/q)^α under q, which is (α − 1) times the divergence.
    moments = np.array(
        [max(n - 1, 0) * skellam_divergence(least_l2**2, least_l2, variance, n) for n in every]
    )
    sampled = [_with_sampling(moments[: order + 1], rate) for order in whole]
    # Those moments are convex in the order, so a line between whole orders lies above them.
    return np.interp(orders, whole, sampled) / (orders - 1)


def _with_sampling(moments: np.ndarray, rate: float) -> float:
    """The binomial expansion for adding a client. Removing one costs no more, since the noise is
    symmetric (Mironov, Talwar and Zhang, arXiv:1908.10530, theorem 5).
    """
    if rate == 1:
        return moments[-1]
    order, taken = len(moments) - 1, np.arange(len(moments))
    ways = -np.log(order + 1) - special.betaln(order - taken + 1, taken + 1)
    chances = ways + taken * math.log(rate) + (order - taken) * math.log1p(-rate)
    # Less the 1 that they add up to, beside which a tiny divergence would be lost in rounding.
    excess = moments[2:] + np.log(-np.expm1(-moments[2:]))
    return float(np.logaddexp(0, special.logsumexp([-np.inf, *(chances[2:] + excess)])))
