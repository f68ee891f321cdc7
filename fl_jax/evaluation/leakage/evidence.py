"""What an attack's scores show: who took part, and which ε that rules out. Members score higher."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, stats

from fl_jax.federated.auditing.lower_bound import epsilon_lower_bound
from fl_jax.privacy.accounting.statement import FALSE_POSITIVE_RATE

Scores = Float[np.ndarray, " speakers"]

_CONFIDENCE = 0.95
# The attack guesses for these shares of the pairs, the clearest first. It keeps the best of the
# three bounds, so each is allowed a third of the significance level.
_SHARES = (0.25, 0.5, 1)


def separation(members: Scores, others: Scores) -> dict[str, Any]:
    """The ROC curve, from the strictest threshold, and its best point with few false positives."""
    thresholds = np.append(np.inf, np.unique(np.append(members, others))[::-1])

    def accused(scores: Scores) -> np.ndarray:
        return (len(scores) - np.searchsorted(np.sort(scores), thresholds)) / len(scores)

    area, fpr, tpr = auc(members, others), accused(others), accused(members)
    best = np.searchsorted(fpr, FALSE_POSITIVE_RATE, side="right") - 1
    return {
        "members": len(members),
        "non_members": len(others),
        "auc": area,
        "interval": auc_interval(area, len(members), len(others)),
        "confidence": _CONFIDENCE,
        "tpr": float(tpr[best]),
        "fpr": float(fpr[best]),
        "roc": {"fpr": fpr.tolist(), "tpr": tpr.tolist()},
    }


def auc(members: Scores, others: Scores) -> float:
    """The chance that a member scores above another speaker. Guessing has 0.5.

    jax-privacy's auditor takes the area under the curve's hull, which is above 0.5 for guesses too.
    """
    return float(stats.mannwhitneyu(members, others).statistic / (len(members) * len(others)))


def auc_interval(found: float, members: int, others: int) -> list[float]:
    """Newcombe's score interval (Statistics in Medicine 25, 2006, method 5).

    Unlike a bootstrap's, it does not shrink to a point when the two groups do not overlap.
    """
    z, size = stats.norm.ppf((1 + _CONFIDENCE) / 2), (members + others) / 2

    def beyond_chance(true: float) -> float:
        spread = 1 + (size - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return abs(true - found) - z * math.sqrt(true * (1 - true) * spread / (members * others))

    inside = min(max(found, 1e-9), 1 - 1e-9)
    return [
        found if found == end else float(optimize.brentq(beyond_chance, inside, end))
        for end in (0, 1)
    ]


class Guesses(NamedTuple):
    """`largest_bound` is what they would have shown if all had been right."""

    epsilon_lower_bound: float
    largest_bound: float
    guesses: int
    right: int


def guess_coins(
    scores: Float[np.ndarray, "pairs 2"],
    coins: Int[np.ndarray, " pairs"],
    adjacency: str,
    delta: float,
) -> Guesses:
    """Which canary of each pair took part. `scores` must come from no look at the coins."""
    pairs, lead = len(coins), scores[:, 1] - scores[:, 0]
    is_right = ((lead > 0) == coins)[np.argsort(-np.abs(lead), kind="stable")]

    def bound(guesses: int, right: int) -> float:
        return epsilon_lower_bound(
            canaries=pairs,
            guesses=guesses,
            right=right,
            delta=delta,
            confidence=1 - (1 - _CONFIDENCE) / len(_SHARES),
            # The other side of a coin takes one canary out and puts one in.
            changes=1 if adjacency == "replace-one" else 2,
        )

    counts = [math.ceil(share * pairs) for share in _SHARES]
    tries = [(count, int(is_right[:count].sum())) for count in counts]
    found, guesses, right = max((bound(*each), *each) for each in tries)
    return Guesses(found, max(bound(count, count) for count in counts), guesses, right)
