"""The attack's figures, on scores whose truth is known."""

import functools
import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

from fl_jax.evaluation.leakage import evidence
from fl_jax.evaluation.leakage.evidence import guess_coins
from fl_jax.federated.auditing.lower_bound import epsilon_lower_bound


@pytest.fixture(autouse=True)
def _each_bound_once(monkeypatch):
    """Thousands of repeats have only a few dozen counts of right guesses between them."""
    monkeypatch.setattr(evidence, "epsilon_lower_bound", functools.cache(epsilon_lower_bound))


def bound(scores, coins, adjacency="replace-one", delta=0):
    return guess_coins(scores, coins, adjacency=adjacency, delta=delta)


@pytest.mark.parametrize("seed", range(5))
def test_the_curve_and_its_area_are_those_of_plain_counting(seed, monkeypatch):
    monkeypatch.setattr(evidence, "FALSE_POSITIVE_RATE", 0.2)
    rng = np.random.default_rng(seed)
    members, others = rng.integers(2, 12, 17), rng.integers(0, 10, 23)  # With ties.
    wins = [(a > b) + (a == b) / 2 for a, b in itertools.product(members, others)]
    found = evidence.separation(members, others)
    assert found["auc"] == pytest.approx(np.mean(wins))
    assert np.trapezoid(found["roc"]["tpr"], found["roc"]["fpr"]) == pytest.approx(np.mean(wins))
    points = [(np.mean(others >= t), np.mean(members >= t)) for t in range(13)]
    assert (found["fpr"], found["tpr"]) == max(point for point in points if point[0] <= 0.2)


@pytest.mark.parametrize("shift", [0, 1, 2.5])
def test_the_interval_holds_the_true_auc_19_times_in_20(shift):
    rng, true, held = np.random.default_rng(0), special.ndtr(shift / math.sqrt(2)), []
    for _ in range(300):
        found = evidence.auc(rng.normal(shift, 1, 60), rng.normal(0, 1, 40))
        low, high = evidence.auc_interval(found, 60, 40)
        held.append(low <= true <= high)
    assert 0.925 <= np.mean(held) < 1


def test_groups_that_do_not_overlap_still_have_an_interval():
    (low, high), mirrored = evidence.auc_interval(1, 10, 10), evidence.auc_interval(0, 10, 10)
    assert (0.7 < low < 0.9, high) == (True, 1)
    assert mirrored == pytest.approx([0, 1 - low])


def test_canaries_who_never_joined_give_a_bound_in_at_most_one_repeat_in_20():
    rng = np.random.default_rng(0)
    each = (bound(rng.normal(size=(100, 2)), rng.integers(2, size=100)) for _ in range(5000))
    assert np.mean([found.epsilon_lower_bound > 0 for found in each]) <= 0.05


def test_equal_scores_tell_nothing_of_the_coins():
    coins = np.random.default_rng(0).integers(2, size=100)
    assert bound(np.zeros((100, 2)), coins).epsilon_lower_bound == 0


@pytest.mark.parametrize(("adjacency", "changes"), [("replace-one", 1), ("zero-out", 2)])
def test_the_bound_comes_close_to_randomised_response_and_stays_under_it(adjacency, changes):
    """Under zero-out, a fair guess for an empty place is ε from either canary at the least."""
    rng, epsilon, found = np.random.default_rng(0), 1, []
    for _ in range(2000):
        coins = rng.integers(2, size=1000)
        told = coins ^ (rng.random(1000) > special.expit(changes * epsilon))
        found.append(bound(np.eye(2)[told], coins, adjacency).epsilon_lower_bound)
    assert np.mean(np.array(found) > epsilon) <= 0.05
    assert np.mean(found) > 0.8 * epsilon


def test_with_every_guess_right_it_is_clopper_and_pearsons_bound():
    coins = np.arange(100) % 2
    least_rate = stats.beta.ppf(0.05 / 3, 100, 1)
    found = bound(np.eye(2)[coins], coins)
    assert found == pytest.approx((special.logit(least_rate),) * 2 + (100, 100))
    assert bound(np.eye(2)[coins], coins, delta=1e-4).largest_bound < found.largest_bound
