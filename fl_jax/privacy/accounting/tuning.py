"""A random search, whose choice costs little (Papernot and Steinke, arXiv:2110.03620).

It takes a secret number of trainings, and shows only the best. Its bound stands even where the
trials that were drawn would compose to less: to choose by their number would give that away.
"""

import numpy as np

# What `RepeatAndSelectDpEvent` runs. That event cannot hold Skellam noise, and this takes any.
from dp_accounting.rdp.rdp_privacy_accountant import _compute_rdp_repeat_and_select
from scipy import optimize, stats

_LOGARITHMIC = 0  # The shape of the distribution, as dp-accounting numbers them.


def draw_trials(mean: float, rng: np.random.Generator) -> int:
    """From the logarithmic distribution: most draws are under the mean, and a few far above."""
    p = optimize.brentq(lambda p: stats.logser.mean(p) - mean, 1e-9, 1 - 1e-12, xtol=1e-15)
    return int(rng.logseries(p))


def of_the_best(orders: np.ndarray, divergences: np.ndarray, mean: float) -> np.ndarray:
    """The Rényi DP of the search, from that of one trial."""
    return np.asarray(_compute_rdp_repeat_and_select(orders, divergences, mean, _LOGARITHMIC))
