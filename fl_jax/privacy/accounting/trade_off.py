"""The most that any attack can find at each false-positive rate, and the μ that sums that up."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from fl_jax.privacy.accounting.statement import FALSE_POSITIVE_RATE, RAREST_ERROR

# A μ fits if its curve is nowhere above the true one by more than this true-positive rate.
_LARGEST_GAP = 0.1


class BestAttack(NamedTuple):
    """`tpr` is at `FALSE_POSITIVE_RATE`. Both are upper bounds."""

    mu: float | None
    tpr: float


def gaussian_tpr(mu: float, fpr: float | np.ndarray) -> np.ndarray:
    return ndtr(ndtri(fpr) + mu)


def most_tpr(epsilons: np.ndarray, deltas: np.ndarray, fprs: np.ndarray) -> np.ndarray:
    """What the strictest of these (ε, δ) allows at each false-positive rate."""
    odds, fprs = np.exp(np.minimum(epsilons, 700)), fprs[:, None]
    allowed = np.minimum(odds * fprs + deltas, 1 - (1 - deltas - fprs).clip(min=0) / odds)
    return allowed.min(axis=1)


def against_gaussian(mu: float) -> BestAttack:
    return BestAttack(float(mu), float(gaussian_tpr(mu, FALSE_POSITIVE_RATE)))


def against_profile(epsilons: np.ndarray, deltas: np.ndarray) -> BestAttack:
    """Given a δ for each of some ε, which rise from 0."""
    # The curve is a polygon, and symmetric about the point where both errors are equally likely.
    # A Gaussian's is concave, so it is above the polygon if it is above the corners.
    balanced = max((1 - deltas[0]) / 2, RAREST_ERROR)
    corners = -np.diff(deltas) / np.diff(np.exp(epsilons))
    fprs = np.append(corners, [0, 1]).clip(RAREST_ERROR, balanced)
    tprs = most_tpr(epsilons, deltas, fprs)
    mu = (ndtri(tprs) - ndtri(fprs)).max()
    if balanced > RAREST_ERROR and (gaussian_tpr(mu, fprs) - tprs).max() <= _LARGEST_GAP:
        return against_gaussian(mu)
    return BestAttack(None, most_tpr(epsilons, deltas, np.array([FALSE_POSITIVE_RATE])).item())


def against_divergences(orders: np.ndarray, divergences: np.ndarray) -> BestAttack:
    """From Rényi DP, by Proposition 10 of arXiv:1702.07476. It is too loose to fit a μ to."""
    exponents = (divergences + math.log(FALSE_POSITIVE_RATE)) * (1 - 1 / orders)
    return BestAttack(None, math.exp(min(exponents.min(), 0)))
