"""A lower bound on ε from guesses about one run (Steinke, Nasr and Jagielski, arXiv:2305.08846)."""

import numpy as np
from scipy import optimize, special, stats


def epsilon_lower_bound(
    *, canaries: int, guesses: int, right: int, delta: float, confidence: float
) -> float:
    """The largest ε that `right` correct guesses rule out.

    Each canary must have been included by a fair coin, and the number of guesses fixed beforehand.
    """

    def doubt(epsilon: float) -> float:
        """Over the allowed chance that an (ε, δ)-private run lets so many guesses be right."""
        private = stats.binom(guesses, special.expit(epsilon))
        shortfall = np.arange(1, right + 1)
        near_misses = np.cumsum(private.pmf(right - shortfall)) / shortfall
        chance = private.sf(right - 1) + 2 * canaries * delta * near_misses.max(initial=0)
        return chance - (1 - confidence)

    return 0.0 if doubt(0) >= 0 else optimize.brentq(doubt, 0, 40)
