"""Guesses which canary of each pair took part. Many right guesses rule out a small ε."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fl_jax.federated.auditing.lower_bound import epsilon_lower_bound

# The attack guesses for these shares of the pairs, the clearest first. It keeps the best of the
# three bounds, so each is allowed a third of the significance level.
_SHARES = (0.25, 0.5, 1)


class Guesses(NamedTuple):
    """`largest_bound` is what they would have shown if all had been right."""

    epsilon_lower_bound: float
    largest_bound: float
    guesses: int
    right: int


def guess_coins(
    scores: Float[np.ndarray, "pairs 2"],
    coins: Int[np.ndarray, " pairs"],
    *,
    adjacency: str,
    delta: float,
    confidence: float,
) -> Guesses:
    """`scores` must have been computed without a look at the coins."""
    pairs, lead = len(coins), scores[:, 1] - scores[:, 0]
    is_right = ((lead > 0) == coins)[np.argsort(-np.abs(lead), kind="stable")]

    def bound(guesses: int, right: int) -> float:
        return epsilon_lower_bound(
            canaries=pairs,
            guesses=guesses,
            right=right,
            delta=delta,
            confidence=1 - (1 - confidence) / len(_SHARES),
            # The other side of a coin takes one canary out and puts one in.
            changes=1 if adjacency == "replace-one" else 2,
        )

    counts = [math.ceil(share * pairs) for share in _SHARES]
    tries = [(count, int(is_right[:count].sum())) for count in counts]
    found, guesses, right = max((bound(*each), *each) for each in tries)
    return Guesses(found, max(bound(count, count) for count in counts), guesses, right)
