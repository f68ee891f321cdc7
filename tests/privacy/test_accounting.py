import math

import dp_accounting
import numpy as np
import pytest
import scipy.optimize
from scipy.stats import norm

from fl_jax import privacy_guarantee
from fl_jax.privacy.accounting.accountant import account
from fl_jax.privacy.accounting.mechanism import Mechanism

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
        *[(key, 0) for key in SETTING],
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


# σ_DP, S, K and rounds of the paper's table; its ε; dp-accounting's by RDP and by PLD. δ is 1e-9.
PAPER = [
    (3e-5, 51_200, 1_737_650, 2006, 6.5, 6.506, 6.176),
    (2e-5, 102_400, 3_475_300, 2006, 4.5, 4.439, 4.217),
    (1e-5, 102_400, 3_475_300, 2006, 13, 12.61, 11.92),
    (1e-5, 204_800, 6_950_600, 2006, 4.5, 4.439, 4.217),
    (3e-6, 204_800, 6_950_600, 2006, 42, 42.09, 39.39),
    (3e-6, 204_800, 69_506_000, 2034, 7.2, 7.223, 6.295),
    (3e-6, 204_800, 695_060_000, 3390, 3.7, 3.699, 2.626),
    (1e-4, 51_200, 1_737_650, 2006, 1.6, 1.553, 1.477),
    (5e-5, 51_200, 1_737_650, 2006, 3.5, 3.385, 3.214),
    (5e-6, 204_800, 69_506_000, 2034, 2.1, 1.906, 1.159),
    (1e-5, 1024, 34_753, 2006, 1.1e7, 1.044e7, None),
]


@pytest.mark.parametrize(("sigma", "size", "population", "rounds", "paper", "rdp", "pld"), PAPER)
def test_the_papers_table(sigma, size, population, rounds, paper, rdp, pld):
    setting = {"population": population, "cohort_size": size, "rounds": rounds, "sigma": sigma}
    by_rdp, best = (privacy_guarantee(**setting, delta=1e-9, accountant=a) for a in ("rdp", "pld"))
    assert by_rdp.epsilon == pytest.approx(rdp, rel=0.01)
    assert by_rdp.epsilon == pytest.approx(paper, rel=0.1)
    assert best.epsilon == pytest.approx(pld or rdp, rel=0.01)
    assert best.accountant == ("pld" if pld else "rdp")


def test_one_round_at_a_small_rate_is_not_free_by_rdp():
    found = guarantee(population=100_000, cohort_size=105, rounds=1, delta=1e-3, accountant="rdp")
    assert found.epsilon == pytest.approx(0.2548, rel=0.001)


def test_rounding_never_turns_a_tiny_divergence_into_no_loss():
    setting = {"population": 10**9, "cohort_size": 1, "noise_multiplier": 1000, "delta": 1e-15}
    assert guarantee(**setting, accountant="rdp").epsilon > 0.01


def test_the_grid_follows_a_tiny_epsilon():
    # With so much noise, the sampled Gaussians add up to very nearly one Gaussian.
    found = guarantee(noise_multiplier=200, delta=1e-9)
    assert found.epsilon == pytest.approx(gaussian_epsilon(200 / 0.01 / 1000**0.5, 1e-9), rel=0.01)


def test_a_tiny_multiplier_falls_back_to_rdp_and_says_so():
    found = guarantee(noise_multiplier=1e-4)
    assert (found.accountant, 1e8 < found.epsilon < math.inf) == ("rdp", True)


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
def test_composition_equals_the_librarys_with_whole_number_multipliers_too(accountant):
    library = {"pld": dp_accounting.pld.PLDAccountant, "rdp": dp_accounting.rdp.RdpAccountant}
    expected = library[accountant]()
    for rate, z, rounds in ((0.1, 2.0, 30), (0.02, 1.0, 50)):
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(z))
        expected.compose(event, rounds)
    found = account([Mechanism(100, 10, 2, 30), Mechanism(500, 10, 1, 50)], 1e-5, accountant)
    assert found.epsilon == pytest.approx(expected.get_epsilon(1e-5), rel=0.002)


@pytest.mark.parametrize("seed", range(8))
def test_calibration_meets_the_target_from_below(seed):
    rng = np.random.default_rng(seed)
    target = 10 ** rng.uniform(-2, 3)
    setting = {
        "cohort_size": int(10 ** rng.uniform(1, 4)),
        "rounds": int(10 ** rng.uniform(0, 3.5)),
        "accountant": ("pld", "rdp")[seed % 4 == 1],
        "sampling": ("poisson", "fixed")[seed == 2],
    }
    z = guarantee(**setting, noise_multiplier=None, epsilon=target).noise_multiplier
    assert 0.99 * target <= guarantee(**setting, noise_multiplier=z).epsilon <= target


def test_a_target_below_rdps_floor_is_refused_with_the_floor_and_met_by_pld():
    setting = {"noise_multiplier": None, "epsilon": 0.01, "delta": 1e-9}
    with pytest.raises(ValueError, match=r"unreachable.*0\.0125"):
        guarantee(**setting, accountant="rdp")
    assert 0.0099 <= guarantee(**setting).epsilon <= 0.01


@pytest.mark.parametrize("key", ["sigma", "epsilon"])
def test_the_noise_is_given_in_exactly_one_valid_way(key):
    with pytest.raises(ValueError, match="exactly one"):
        guarantee(**{key: 1.0})
    for bad in (0, -1, math.nan):
        with pytest.raises(ValueError, match=key):
            guarantee(noise_multiplier=None, **{key: bad})
