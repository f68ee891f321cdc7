"""A lower bound on ε from guesses about one run (Steinke, Nasr and Jagielski, arXiv:2305.08846)."""

import numpy as np
from scipy import optimize, special, stats


def epsilon_lower_bound(
    *, canaries: int, guesses: int, right: int, delta: float, confidence: float, changes: int = 1
) -> float:
    """The largest ε that `right` correct guesses rule out.

    Each canary must have been included by a fair coin, and the number of guesses fixed beforehand.

    Args:
      changes: How many steps between neighbouring populations it takes to turn one coin over.
    """

    def excess(epsilon: float) -> float:
        """Over the allowed chance that an (ε, δ)-private run lets so many guesses be right."""
        # What that guarantee says of a coin, by group privacy.
        coin_epsilon = changes * epsilon
        coin_delta = delta * np.exp(epsilon * np.arange(changes)).sum()
        accuracy = special.expit(coin_epsilon)
        shortfall = np.arange(1, right + 1)
        near_misses = np.cumsum(stats.binom.pmf(right - shortfall, guesses, accuracy)) / shortfall
        chance = stats.binom.sf(right - 1, guesses, accuracy)
        chance += 2 * canaries * coin_delta * near_misses.max(initial=0)
        return chance - (1 - confidence)

    return 0.0 if excess(0) >= 0 else optimize.brentq(excess, 0, 40)
