"""The cost of choosing among trainings (Papernot and Steinke, arXiv:2110.03620)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dp_accounting import rdp

# What `RepeatAndSelectDpEvent` runs. That event cannot hold Skellam noise, and this takes any.
from dp_accounting.rdp.rdp_privacy_accountant import _compute_rdp_repeat_and_select
from scipy import optimize, stats

from fl_jax.accounting.accountant import ORDERS, divergences_of, epsilon_of, require_composable
from fl_jax.accounting.mechanism import Mechanism

_LOGARITHMIC = 0  # The shape of the distribution, as dp-accounting numbers them.


class Search(NamedTuple):
    """A secret number of trainings, from `draw_trials`, of which only the best is shown."""

    trial: Mechanism
    mean_trials: float


def draw_trials(mean: float, rng: np.random.Generator) -> int:
    """From the logarithmic distribution: most draws are under the mean, and a few far above."""
    p = optimize.brentq(lambda p: stats.logser.mean(p) - mean, 1e-9, 1 - 1e-12, xtol=1e-15)
    return int(rng.logseries(p))


def total_epsilon(
    shown: Sequence[Mechanism], searches: Sequence[Search], delta: float, accountant: str = "pld"
) -> float:
    """Of trainings that may all be published, together with the winners of the searches.

    A search has a bound in Rényi DP alone. It stands even where the trials that were drawn would
    compose to less: to choose by their number would give that number away.
    """
    if not searches:
        return epsilon_of(shown, delta, accountant)[0]
    require_composable([*shown, *(search.trial for search in searches)])
    divergences = divergences_of(shown)
    for trial, mean in searches:
        one = divergences_of([trial])
        divergences += _compute_rdp_repeat_and_select(ORDERS, one, mean, _LOGARITHMIC)
    return float(rdp.compute_epsilon(ORDERS, divergences, delta)[0])
