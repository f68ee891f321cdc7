"""How well a score tells the members of a training from the others. Members score higher."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, stats

Scores = Float[np.ndarray, " speakers"]


class Curve(NamedTuple):
    """The false-positive and true-positive rates of every threshold, from the strictest."""

    fpr: np.ndarray
    tpr: np.ndarray

    def best_within(self, fpr: float) -> tuple[float, float]:
        """The point that finds the most members with no more false positives than that."""
        last = np.searchsorted(self.fpr, fpr, side="right") - 1
        return float(self.fpr[last]), float(self.tpr[last])


def curve(members: Scores, others: Scores) -> Curve:
    thresholds = np.append(np.inf, np.unique(np.append(members, others))[::-1])

    def accused(scores: Scores) -> np.ndarray:
        return (len(scores) - np.searchsorted(np.sort(scores), thresholds)) / len(scores)

    return Curve(accused(others), accused(members))


def auc(members: Scores, others: Scores) -> float:
    """The chance that a member scores above another speaker. Guessing has 0.5.

    jax-privacy's auditor takes the area under the curve's hull, which is above 0.5 for guesses too.
    """
    return float(stats.mannwhitneyu(members, others).statistic / (len(members) * len(others)))


def auc_interval(found: float, members: int, others: int, confidence: float) -> list[float]:
    """Newcombe's score interval (Statistics in Medicine 25, 2006, method 5).

    Unlike a bootstrap's, it does not shrink to a point when the two groups do not overlap.
    """
    z, size = stats.norm.ppf((1 + confidence) / 2), (members + others) / 2

    def beyond_chance(true: float) -> float:
        spread = 1 + (size - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return abs(true - found) - z * math.sqrt(true * (1 - true) * spread / (members * others))

    inside = min(max(found, 1e-9), 1 - 1e-9)
    return [
        found if found == end else float(optimize.brentq(beyond_chance, inside, end))
        for end in (0, 1)
    ]
