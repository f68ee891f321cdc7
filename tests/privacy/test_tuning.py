"""The cost of choosing among trainings."""

import dataclasses

import dp_accounting
import numpy as np
import pytest
from scipy import stats

from fl_jax.privacy.accounting.accountant import epsilon_of
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.privacy.accounting.renyi import draw_trials

RUN = Mechanism(population=2000, cohort_size=100, noise_multiplier=1, rounds=100)


def search(mean):
    return dataclasses.replace(RUN, trials=mean)


def test_one_run_ten_runs_and_the_best_of_about_ten():
    assert epsilon_of([RUN], 1e-5, "rdp")[0] == pytest.approx(4.0389, abs=5e-5)
    assert epsilon_of([RUN] * 10, 1e-5, "rdp")[0] == pytest.approx(12.017, abs=5e-4)
    assert epsilon_of([search(10)], 1e-5)[0] == pytest.approx(6.3367, abs=5e-5)


def test_searches_compose_with_each_other_and_with_plain_runs():
    one = dp_accounting.PoissonSampledDpEvent(0.05, dp_accounting.GaussianDpEvent(1))
    run, oracle = dp_accounting.SelfComposedDpEvent(one, 100), dp_accounting.rdp.RdpAccountant()
    for mean in (3, 20):
        oracle.compose(dp_accounting.dp_event.RepeatAndSelectDpEvent(run, mean, shape=0))
    found, _ = epsilon_of([RUN, search(3), search(20)], 1e-6)
    assert found == pytest.approx(oracle.compose(run).get_epsilon(1e-6))


def test_the_number_of_trials_is_logarithmic_with_the_mean_that_is_accounted_for():
    rng = np.random.default_rng(0)
    drawn = np.array([draw_trials(3, rng) for _ in range(1000)])
    p = 0.851  # -p / ((1 - p) ln(1 - p)) = 3
    expected = [p**k / (-k * np.log(1 - p)) for k in range(1, 8)]
    counts = np.bincount(drawn.clip(max=8))[1:]
    assert stats.chisquare(counts, 1000 * np.array([*expected, 1 - sum(expected)])).pvalue > 0.01
