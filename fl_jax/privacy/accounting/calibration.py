"""The noise, or the population, that reaches a target ε."""

import math
from collections.abc import Callable, Sequence

from fl_jax.checks import require_positive
from fl_jax.privacy.accounting.accountant import Guarantee, account, epsilon_of
from fl_jax.privacy.accounting.mechanism import LEAST_NOISE, MOST_NOISE, Mechanism

_TOLERANCE = 0.003


def calibrate(
    mechanisms: Callable[[float], Sequence[Mechanism]],
    epsilon: float,
    delta: float,
    accountant: str = "pld",
) -> Guarantee:
    """The guarantee of about the least noise z for which `mechanisms(z)` stays within ε."""
    z = least_within(
        lambda z: epsilon_of(mechanisms(z), delta, accountant)[0], epsilon, LEAST_NOISE, MOST_NOISE
    )
    found = account(mechanisms(z), delta, accountant)
    if found.epsilon > epsilon:
        raise ValueError(
            f"epsilon={epsilon:g} is unreachable: however much noise is added, ε stays at "
            f"{found.epsilon:.3g} or more ({found.accountant.upper()} accountant, δ = {delta:g})"
        )
    return found


def least_within(
    epsilon_at: Callable[[float], float], epsilon: float, low: float, high: float
) -> float:
    """About the least x in [low, high] whose ε is within the target, or else `high`.

    ε must fall as x grows. The result is always a point that was computed, never an estimate, and
    the search ends once its ε is within 0.3% of the target.
    """
    require_positive("epsilon", epsilon)
    high_epsilon, low_epsilon = epsilon_at(high), math.inf
    aim = epsilon * (1 - _TOLERANCE / 2)
    while high_epsilon < epsilon * (1 - _TOLERANCE) and high > low * (1 + 1e-6):
        # ε is close to a power of x, so interpolate in logarithms once both ends have one.
        share = 0.5
        if high_epsilon > 0 and low_epsilon < 10 * high_epsilon:
            share = math.log(low_epsilon / aim) / math.log(low_epsilon / high_epsilon)
        middle = low * (high / low) ** min(max(share, 0.1), 0.9)
        if (found := epsilon_at(middle)) <= epsilon:
            high, high_epsilon = middle, found
        else:
            low, low_epsilon = middle, found
    return high
