"""The noise, or the population, that reaches a target ε."""

import math
from collections.abc import Callable, Sequence

from fl_jax.accounting.accountant import Guarantee, account
from fl_jax.accounting.mechanism import LEAST_NOISE, MOST_NOISE, Mechanism
from fl_jax.checks import require_positive

_TOLERANCE = 0.003


def calibrate(
    mechanisms: Callable[[float], Sequence[Mechanism]],
    epsilon: float,
    delta: float,
    accountant: str = "pld",
) -> Guarantee:
    """The guarantee of about the least noise z for which `mechanisms(z)` stays within ε."""
    found = least_within(
        lambda z: account(mechanisms(z), delta, accountant), epsilon, LEAST_NOISE, MOST_NOISE
    )[1]
    if found.epsilon > epsilon:
        raise ValueError(
            f"epsilon={epsilon:g} is unreachable: however much noise is added, ε stays at "
            f"{found.epsilon:.3g} or more ({found.accountant.upper()} accountant, δ = {delta:g})"
        )
    return found


def least_within(
    guarantee: Callable[[float], Guarantee], epsilon: float, low: float, high: float
) -> tuple[float, Guarantee]:
    """About the least x in [low, high] whose ε is within the target, or else `high`.

    ε must fall as x grows. The result is always a point that was computed, never an estimate, and
    the search ends once its ε is within 0.3% of the target.
    """
    require_positive("epsilon", epsilon)
    best = guarantee(high)
    aim, low_epsilon = epsilon * (1 - _TOLERANCE / 2), math.inf
    while best.epsilon < epsilon * (1 - _TOLERANCE) and high > low * (1 + 1e-6):
        # ε is close to a power of x, so interpolate in logarithms once both ends have one.
        share = 0.5
        if best.epsilon > 0 and low_epsilon < 10 * best.epsilon:
            share = math.log(low_epsilon / aim) / math.log(low_epsilon / best.epsilon)
        middle = low * (high / low) ** min(max(share, 0.1), 0.9)
        found = guarantee(middle)
        if found.epsilon <= epsilon:
            high, best = middle, found
        else:
            low, low_epsilon = middle, found.epsilon
    return high, best
