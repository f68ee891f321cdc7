import math

import pytest
import scipy.optimize
from scipy.stats import norm

from fl_jax import privacy_guarantee

SETTING = {
    "population": 10_000,
    "cohort_size": 100,
    "rounds": 1000,
    "delta": 1e-5,
    "noise_multiplier": 1.0,
}


def guarantee(**changes):
    return privacy_guarantee(**SETTING | changes)


def gaussian_epsilon(noise, delta):
    """Balle and Wang's exact curve for one Gaussian of sensitivity 1."""

    def excess(epsilon):
        low, high = (sign / (2 * noise) - epsilon * noise for sign in (-1, 1))
        return norm.cdf(high) - math.exp(epsilon + norm.logcdf(low)) - delta

    return scipy.optimize.brentq(excess, 0, 1e6)


@pytest.mark.parametrize(
    ("changes", "epsilon", "accountant"),
    [
        ({}, 1.829, "pld"),
        ({"accountant": "rdp"}, 2.101, "rdp"),
        ({"sampling": "fixed"}, 20.99, "rdp"),
        ({"noise_multiplier": 1}, 1.829, "pld"),
    ],
)
def test_fixed_cohorts_are_not_accounted_as_poisson(changes, epsilon, accountant):
    found = guarantee(**changes)
    assert (found.epsilon, found.accountant) == (pytest.approx(epsilon, rel=0.002), accountant)


@pytest.mark.parametrize(("sampling", "sensitivity"), [("poisson", 1), ("fixed", 2)])
def test_full_participation_has_a_closed_form(sampling, sensitivity):
    exact = gaussian_epsilon(8 / sensitivity / math.sqrt(4), 1e-5)
    setting = {"cohort_size": 10_000, "rounds": 4, "noise_multiplier": 8, "sampling": sampling}
    assert guarantee(**setting).epsilon == pytest.approx(exact, rel=1e-6)
    assert exact < guarantee(**setting, accountant="rdp").epsilon < 1.15 * exact


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, bad) for key in SETTING for bad in (-1, math.nan, math.inf)],
        *[(key, 0) for key in SETTING if key != "rounds"],
        ("cohort_size", 10_001),
        ("delta", 1),
        ("rounds", 1.5),
        ("sampling", "shuffled"),
        ("accountant", "gdp"),
    ],
)
def test_nonsense_is_refused_by_name(key, value):
    with pytest.raises(ValueError, match=key):
        guarantee(**{key: value})
