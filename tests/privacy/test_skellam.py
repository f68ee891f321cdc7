"""Secure aggregation's arithmetic, its noise and its ε."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import fl_jax
from fl_jax.federated.auditing.canaries import own_round
from fl_jax.privacy.accounting.renyi import skellam_divergence, skellam_divergences
from fl_jax.privacy.accounting.statement import statement
from fl_jax.privacy.modular_sum import Grid, ModularSum
from fl_jax.privacy.private_sum import SumState
from tests.federated import problem
from tests.federated.problem import KEY
from tests.small_runs import lines, small, weights

CLIP, SIZE = fl_jax.GlobalClip(0.5), 2**15
SETTING = {"population": 1000, "cohort_size": 50, "rounds": 100, "delta": 1e-5}


def test_the_divergence_has_the_published_figures():
    assert skellam_divergence(1, 1, 4, 2) == 0.390625
    assert skellam_divergence(1, 1, 100, 8) == pytest.approx(0.040525, rel=1e-12)


@pytest.mark.parametrize("rate", [0.05, 1])
@pytest.mark.parametrize("shift", [2, 3, 8])
def test_it_lies_above_the_exact_divergence_in_both_directions(shift, rate):
    z, orders, values = 1.5, np.array([1.5, 2, 2.7, 4]), np.arange(-15 * shift, 20 * shift)
    noise = stats.skellam(*[(z * shift) ** 2 / 2] * 2)
    q = noise.pmf(values)
    p = (1 - rate) * q + rate * noise.pmf(values - shift)
    bounds = skellam_divergences(z, least_l2=2, rate=rate, orders=orders)
    for order, bound in zip(orders, bounds, strict=True):
        for a, b in (np.log([p, q]), np.log([q, p])):
            assert special.logsumexp(order * a + (1 - order) * b) / (order - 1) <= bound


def test_with_many_bits_epsilon_nears_the_gaussians_and_the_servers_has_no_amplification():
    def epsilon(**options):
        return fl_jax.privacy_guarantee(**SETTING | options, noise_multiplier=1.0, accountant="rdp")

    secure, gaussian = epsilon(noise="skellam", sampling="poisson"), epsilon()
    assert gaussian.epsilon <= secure.epsilon < 1.02 * gaussian.epsilon
    assert secure.epsilon < epsilon(noise="skellam", sampling="poisson", bits=8).epsilon
    unsampled = epsilon(cohort_size=1000).epsilon
    assert unsampled <= secure.server_epsilon < 1.2 * unsampled
    assert gaussian.server_epsilon is None
    assert "all but the server; against a server" in statement(dataclasses.asdict(secure))
    separated = epsilon(noise="skellam")
    assert separated.server_epsilon == separated.epsilon >= epsilon(sampling="separated").epsilon
    assert epsilon(noise="skellam", sampling="fixed").epsilon > 3 * unsampled


def test_cohorts_that_can_be_guessed_keep_the_skellam_accountant():
    sampler = fl_jax.CohortSampler(100, 10, seed=0)
    secure, gaussian = (
        sampler.guarantee(noise(2.0), rounds=20, delta=1e-5)
        for noise in (fl_jax.SkellamNoise, fl_jax.GaussianNoise)
    )
    assert secure.server_epsilon == secure.epsilon > gaussian.epsilon


@pytest.mark.parametrize("size", [1, 100, 1024])
def test_rounding_is_unbiased_and_always_within_the_sensitivity(size):
    modular = ModularSum(1, fl_jax.GlobalClip(2.0), fl_jax.SkellamNoise(1.0, bits=10))
    update = np.random.default_rng(0).normal(size=size).astype("f")
    update *= 2 / np.linalg.norm(update)
    grid, terms = modular.grid(update), modular.terms(SumState(), update, KEY, 0)
    encode = jax.vmap(lambda key: modular.encode(update, terms, key))
    sent, signs = np.array(encode(jax.random.split(KEY, 400))), np.array(terms.signs)
    assert np.linalg.norm(sent, axis=1).max() <= grid.sensitivity
    rotation = scipy.linalg.hadamard(grid.length) / grid.length**0.5
    exact = rotation @ (signs * np.pad(update, (0, grid.length - size))) * grid.scale / 2
    assert np.abs(sent - exact).max() < 1.001
    assert np.abs(sent.mean(axis=0) - exact).max() < 0.15
    wrapped = sent[0] + 2**10 * np.arange(grid.length, dtype="int32")
    assert_array_equal(*(modular.decode(x, terms, update) for x in (wrapped, sent[0])))


def test_without_noise_the_sum_is_the_plain_one_on_any_devices():
    cohort = problem.make_cohort()
    expected = problem.flat(problem.mean_update(problem.make_params(), cohort, CLIP))
    for devices in (1, 4):
        options = {"noise": fl_jax.SkellamNoise(0.0), "mesh": problem.mesh_of(devices)}
        algorithm = problem.build(clipping=CLIP, **options)
        assert_allclose(problem.movement(algorithm, cohort), expected, atol=2e-4)


def noise_of(plan, reporting):
    """In units of zC, and the round's metrics."""
    algorithm = own_round(plan)(lambda params, batch, key: 0 * params.sum())
    cohort = fl_jax.Cohort(np.zeros((20, 1)), np.arange(20)[:, None] < reporting)
    state, metrics = algorithm.round(algorithm.init(np.zeros(SIZE, "f")), cohort, KEY)
    assert state.round == 1
    return np.asarray(state.params) * plan.cohort_size / (plan.noise.multiplier * 0.5), metrics


@pytest.mark.parametrize(("bits", "reporting"), [(14, 20), (16, 0), (16, 3), (20, 20), (32, 20)])
def test_the_noise_has_its_variance_at_every_rate_whoever_was_drawn(bits, reporting):
    plan = fl_jax.PrivacyPlan(100, 20, CLIP, fl_jax.SkellamNoise(2.0, bits))
    noise, metrics = noise_of(plan, reporting)
    assert noise.std() == pytest.approx(1, abs=0.02)
    assert stats.kstest(noise, "norm").statistic < 0.015
    assert metrics.bytes_sent == reporting * SIZE * bits / 8


def test_the_fewest_clients_give_the_stated_noise_and_fewer_release_nothing():
    plan = fl_jax.PrivacyPlan(100, 20, CLIP, fl_jax.SkellamNoise(2.0), "separated", drop_out=0.2)
    fewest = next(n for n in range(21) if stats.binom.cdf(n, 20, 0.8) >= 1e-3)
    assert noise_of(plan, fewest)[0].std() == pytest.approx(1, abs=0.02)
    assert noise_of(plan, 20)[0].std() == pytest.approx((20 / fewest) ** 0.5, rel=0.02)
    assert not noise_of(plan, fewest - 1)[0].any()


def test_clients_forget_a_round_that_released_nothing():
    plan = fl_jax.PrivacyPlan(20, 20, CLIP, fl_jax.SkellamNoise(2.0), "separated", drop_out=0.2)
    algorithm = own_round(plan, aggregator=fl_jax.TopK())(lambda params, batch, key: params.sum())
    for reporting, remembered in ((2, 0), (19, 19)):
        cohort = fl_jax.Cohort(np.zeros((20, 1)), np.arange(20)[:, None] < reporting)
        state, _ = algorithm.round(algorithm.init(np.zeros(8, "f")), cohort, KEY)
        assert len(state.clients) == remembered


def test_a_client_without_data_still_adds_its_share():
    plan = fl_jax.PrivacyPlan(20, 20, CLIP, fl_jax.SkellamNoise(2.0), "separated", drop_out=0.2)

    def moved(examples):
        data = fl_jax.ClientData([np.zeros(examples)] * 20, plan.sampler(), batch_size=1, steps=1)
        repeated = dataclasses.replace(plan, secret=plan.secret, _drawn=None)
        algorithm = own_round(repeated)(lambda params, batch, key: 0 * params.sum())
        return algorithm.stream_round(algorithm.init(np.zeros(64, "f")), data.waves(0), KEY)[
            0
        ].params

    assert moved(0).any()
    assert_array_equal(moved(0), moved(1))


def test_it_passes_the_contract_with_a_memory_too():
    plan = fl_jax.PrivacyPlan(100, 10, CLIP, fl_jax.SkellamNoise(1.0))
    assert fl_jax.check_mechanism(plan, fl_jax.TopK(0.5))["bound"].figure > 0.9


def test_what_it_cannot_account_for_is_refused():
    with pytest.raises(ValueError, match="fixed one"):
        fl_jax.PrivacyPlan(1000, 100, fl_jax.AdaptiveClip(), fl_jax.SkellamNoise(1.0))
    with pytest.raises(ValueError, match="bits"):
        fl_jax.SkellamNoise(1.0, bits=33)
    with pytest.raises(ValueError, match="too few"):
        problem.build(clipping=CLIP, noise=fl_jax.SkellamNoise(9.0, 6)).init(problem.make_params())
    with pytest.raises(ValueError, match="overflow"):
        problem.build(clipping=CLIP, noise=fl_jax.SkellamNoise(0.0), weighting="examples")


def test_a_runs_weights_have_the_stated_noise(corpus, tmp_path):
    settings = ["privacy.noise=skellam", "privacy.epsilon=8", "client.learning_rate=0"]
    settings += ["server.optimizer=sgd", "server.learning_rate=1", "checkpoint.keep=9"]
    summary = fl_jax.run("lamb_perlayer", small(corpus, tmp_path, *settings, "diagnostics.every=4"))
    privacy, last = summary["privacy"], weights(tmp_path)
    (tmp_path / "checkpoints" / "4").rename(tmp_path / "aside")
    assert (last - weights(tmp_path)).std() == pytest.approx(2**0.5 * 0.01 * privacy["sigma"], 0.02)
    assert 7.9 < privacy["epsilon"] == privacy["server_epsilon"] <= 8
    first = lines(tmp_path / "metrics.jsonl")[0]
    assert first["bytes_sent"] == first["clients"] * 2 * SIZE


def test_the_noise_is_the_same_on_any_number_of_cores_and_no_two_parts_are_alike(monkeypatch):
    def noise(cores):
        monkeypatch.setattr("fl_jax.privacy.modular_sum.core_count", lambda: cores)
        return grid.draw_noise(jax.random.key_data(jax.random.key(0)), 10)

    grid = Grid(fl_jax.SkellamNoise(1.0), 1.0, 10, None, size=2**19)
    on_one, on_three = noise(1), noise(3)
    np.testing.assert_array_equal(on_one, on_three)
    assert on_one.std() == pytest.approx(grid.sensitivity, rel=0.01)
    assert np.abs(np.corrcoef(on_one.reshape(4, -1)) - np.eye(4)).max() < 0.02
