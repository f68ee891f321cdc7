"""The Rényi divergences of Skellam noise (Agarwal, Kairouz and Liu, arXiv:2110.04995)."""

import math

import numpy as np
from scipy import special


def divergence(l1: float, l2: float, variance: float, order: float) -> float:
    """Of one sum, for a whole `order`. The sensitivities and the variance are in integer units.

    >>> divergence(l1=1, l2=1, variance=4, order=2)
    0.390625
    """
    gaussian = order * l2**2 / (2 * variance)
    return gaussian + min(
        ((2 * order - 1) * l2**2 + 6 * l1) / (4 * variance**2), 1.5 * l1 / variance
    )


def divergences(noise: float, least_l2: float, rate: float, orders: np.ndarray) -> np.ndarray:
    """Of one round with the multiplier `noise`, which a client joins with the chance `rate`.

    The bound falls as the sensitivity grows, so the least one holds for a model of any size. A
    vector of integers has Δ₁ ≤ Δ₂².
    """
    whole = np.unique([1, *np.floor(orders), *np.ceil(orders)]).astype(int)
    every = np.arange(whole[-1] + 1)
    variance = (noise * least_l2) ** 2
    # The logarithm of E(p/q)^α under q, which is (α − 1) times the divergence.
    moments = np.array(
        [max(n - 1, 0) * divergence(least_l2**2, least_l2, variance, n) for n in every]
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
