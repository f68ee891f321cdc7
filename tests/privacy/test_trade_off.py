"""μ, and the best attack that a guarantee allows."""

import dataclasses
import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.special import ndtr, ndtri

import fl_jax
from fl_jax.privacy.accounting.statement import best_attack, statement


def guarantee(z, rate, rounds, **others):
    return fl_jax.privacy_guarantee(
        population=10_000,
        cohort_size=round(10_000 * rate),
        rounds=rounds,
        noise_multiplier=z,
        delta=1e-5,
        **others,
    )


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
def test_mu_is_gdpnums(accountant):
    found = guarantee(1, 0.05, 100, accountant=accountant)
    assert 0.77265 <= found.mu < 0.77265 + 5e-4
    assert "μ = 0.773" in statement(dataclasses.asdict(found))
    assert best_attack(dataclasses.asdict(found)) == (
        "An attack that wrongly accuses 1% of the people who did not take part can find at most "
        "6.1% of those who did: the guarantee is close to Gaussian DP with μ = 0.773, at error "
        "rates down to 1 in 15,000."
    )


def test_without_sampling_it_is_exact():
    assert guarantee(4, 1, 9).mu == pytest.approx(3 / 4)
    assert guarantee(4, 1, 9, sampling="fixed").mu == pytest.approx(2 * 3 / 4)


def test_many_quiet_rounds_approach_the_central_limit():
    """Bu, Dong, Long and Su, arXiv:1911.11607."""
    limit = 0.01 * math.sqrt(20_000 * math.expm1(3**-2))
    assert guarantee(3, 0.01, 20_000).mu == pytest.approx(limit, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"z": 0.5, "rate": 0.01, "rounds": 10},
        {"z": 3, "rate": 0.05, "rounds": 100, "sampling": "fixed"},
    ],
)
def test_there_is_no_mu_where_the_curve_is_not_a_gaussians_or_is_not_known(settings):
    found = guarantee(**settings)
    assert (found.mu, "μ" in best_attack(dataclasses.asdict(found))) == (None, False)
    assert 0.01 < found.best_attack_tpr < 1


@pytest.mark.parametrize("seed", range(6))
def test_the_best_attack_on_one_round_does_no_better_than_stated(seed):
    """That attack is a threshold on the noisy sum."""
    rng = np.random.default_rng(seed)
    z, rate = rng.uniform(0.5, 3), round(rng.uniform(0.05, 0.9), 2)
    found = guarantee(z, rate, 1)

    def tpr(fpr):
        return (1 - rate) * fpr + rate * ndtr(ndtri(fpr) + 1 / z)

    assert tpr(0.01) <= found.best_attack_tpr + 1e-9 < tpr(0.01) + 0.1
    if found.mu is not None:
        fprs = np.geomspace(1e-4, 0.99, 50)
        assert (tpr(fprs) <= ndtr(ndtri(fprs) + found.mu) + 1e-9).all()


def test_many_rounds_have_no_larger_delta_than_their_mu_allows():
    mu = guarantee(1.2, 0.1, 50).mu
    rounds = pld.from_gaussian_mechanism(1.2, sampling_prob=0.1).self_compose(50)
    for epsilon in (0, 0.5, 1, 2):
        allowed = ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon) * ndtr(-mu / 2 - epsilon / mu)
        assert rounds.get_delta_for_epsilon(epsilon) <= allowed
