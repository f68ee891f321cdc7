import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.privacy.seeds import Purpose, seed_key
from tests.federated.problem import KEY, build, flat, make_params, movement, noisy_loss

SIZES = [0, 1, 2, 3, 5, 8, 13, 150, 4, 4, 70, 1]


def ragged(sizes=SIZES):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(n, 3)).astype("f"), rng.normal(size=n).astype("f")) for n in sizes]


def test_poisson_clients_join_independently():
    sampler = fl_jax.CohortSampler(20, 5)
    joined = np.array([np.isin(np.arange(20), sampler.draw(t)) for t in range(4000)])
    assert_allclose(joined.mean(axis=0), 0.25, atol=0.025)
    assert_allclose(np.corrcoef(joined.T), np.eye(20), atol=0.06)
    assert joined.sum(axis=1).var() == pytest.approx(scipy.stats.binom(20, 0.25).var(), rel=0.1)


def test_fixed_cohorts_hold_distinct_clients_and_follow_the_seed():
    one, other = (fl_jax.CohortSampler(50, 10, sampling="fixed", seed=s) for s in (5, 2**40 + 5))
    assert all(len(set(one.draw(t))) == 10 for t in range(20))
    assert list(one.draw(3)) == list(one.draw(3)) != list(other.draw(3))
    assert seed_key(5, Purpose.ROUNDS) != seed_key(2**40 + 5, Purpose.ROUNDS)


def test_the_guarantee_follows_the_sampler():
    found = [
        fl_jax.CohortSampler(10_000, 100, sampling=sampling).guarantee(
            fl_jax.GaussianNoise(1), rounds=1000, delta=1e-5
        )
        for sampling in ("poisson", "fixed")
    ]
    assert [g.epsilon for g in found] == pytest.approx([1.829, 20.99], rel=0.002)
    assert [g.adjacency for g in found] == ["add-remove", "replace-one"]


@pytest.mark.parametrize("work", [{"steps": 3}, {"epochs": 2}], ids=str)
def test_streamed_cohorts_equal_whole_ones(work):
    sampler = fl_jax.CohortSampler(len(SIZES), 10)
    data = fl_jax.ClientData(ragged(), sampler, batch_size=4, weight_cap=10, **work)
    algorithm = build(noisy_loss, clipping=fl_jax.GlobalClip(0.3))
    waves = list(data.waves(0, width=4))
    assert max(wave.step_mask.shape[1] for wave in waves) <= 16
    assert_allclose(movement(algorithm, waves), movement(algorithm, data.cohort(0)), atol=1e-6)


def test_an_epoch_sees_each_example_once_with_capped_weights():
    clients = [np.arange(n, dtype="float32") + 1 for n in SIZES]
    everyone = fl_jax.CohortSampler(len(SIZES), len(SIZES))
    data = fl_jax.ClientData(
        clients, everyone, batch_size=4, epochs=1, weight_cap=8, with_mask=True
    )
    algorithm = build(
        lambda w, batch, key: w * jnp.sum(batch[0], where=batch[1]),
        client_optimizer=optax.sgd(1.0),
        cohort_size=1,
    )
    expected = sum(min(n / 8, 1) * n * (n + 1) / 2 for n in SIZES)
    assert_allclose(movement(algorithm, data.waves(0), np.float32(0)), [expected], rtol=1e-6)


@pytest.mark.parametrize("streamed", [False, True])
def test_poisson_cohorts_are_never_cut_and_seldom_recompile(compilations, streamed):
    sampler = fl_jax.CohortSampler(300, 20)
    data = fl_jax.ClientData(ragged([1, 7, 30] * 100), sampler, batch_size=4, steps=2)
    algorithm = build(
        cohort_size=20, clipping=fl_jax.GlobalClip(1), noise=fl_jax.GaussianNoise(0.1)
    )
    state = algorithm.init(make_params())
    for t in range(30):
        if streamed:
            state, metrics = algorithm.stream_round(state, data.waves(t, width=8), KEY)
        else:
            state, metrics = algorithm.round(state, data.cohort(t), KEY)
        assert metrics.clients == len(sampler.draw(t))
    assert set(collections.Counter(compilations).values()) <= {1, 2}
    assert np.isfinite(flat(state.params)).all()


def test_a_cohort_past_the_usual_width_is_kept_whole():
    class Everyone(fl_jax.CohortSampler):
        def draw(self, round_number):
            return np.arange(self.population)

    data = fl_jax.ClientData(ragged([2] * 100), Everyone(100, 1), batch_size=2, steps=1)
    assert data.cohort(0).step_mask.sum() == 100


@pytest.mark.parametrize(
    ("clients", "population", "message"),
    [
        (ragged(), 50, "population"),
        ([np.ones((2, 3)), np.ones((2, 4))], 2, "client 1"),
        ([(np.ones(2), np.ones(3))], 1, "equal length"),
    ],
)
def test_clients_that_do_not_match_are_refused(clients, population, message):
    with pytest.raises(ValueError, match=message):
        fl_jax.ClientData(clients, fl_jax.CohortSampler(population, 1), batch_size=2, steps=1)


def test_each_process_streams_its_own_share_of_the_cohort(monkeypatch):
    data = fl_jax.ClientData(
        ragged([2] * 9), fl_jax.CohortSampler(9, 2, sampling="fixed"), batch_size=2, steps=1
    )
    whole, shares = data.cohort(0), []
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    for index in range(3):
        monkeypatch.setattr(jax, "process_index", lambda index=index: index)
        (wave,) = data.waves(0)
        shares += list(wave.client_ids[wave.step_mask[:, 0]])
    assert shares == list(whole.client_ids[whole.step_mask[:, 0]])
