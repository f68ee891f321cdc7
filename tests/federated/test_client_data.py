import collections
import dataclasses
import pickle
import tracemalloc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.privacy.seeds import Purpose, seed_key
from tests.federated.problem import (
    KEY,
    build,
    flat,
    make_params,
    mean_update,
    mesh_of,
    movement,
    noisy_loss,
    select,
)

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
    assert all(len(wave.step_mask) <= 4 for wave in waves)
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


class OnDemand(Sequence):
    def __init__(self, clients):
        self.clients, self.read = clients, []

    def __len__(self):
        return len(self.clients)

    def __getitem__(self, client):
        self.read.append(client)
        return self.clients[client]


@pytest.mark.parametrize("work", [{"steps": 3}, {"epochs": 2, "weight_cap": 9}], ids=str)
def test_only_the_drawn_clients_are_read_and_each_once(work):
    clients, sampler = OnDemand(ragged(SIZES * 9)), fl_jax.CohortSampler(108, 10, sampling="fixed")
    data, algorithm = fl_jax.ClientData(clients, sampler, batch_size=4, **work), build()
    assert clients.read == []
    movement(algorithm, data.cohort(0))
    movement(algorithm, data.waves(1, width=4))
    assert clients.read == [*sampler.draw(0), *sampler.draw(1)]


@pytest.mark.parametrize("weighing", ["examples", "equal"])
def test_a_correction_gets_the_mean_weight_of_clients_who_load_on_demand(weighing):
    sampler = fl_jax.CohortSampler(len(SIZES), 4, sampling="fixed", seed=0)
    algorithm = build(correction=fl_jax.Scaffold(), population=len(SIZES), weighting=weighing)

    def correction(clients):
        data = fl_jax.ClientData(clients, sampler, batch_size=4, steps=2, weight_cap=9)
        return flat(
            algorithm.round(algorithm.init(make_params()), data.cohort(0), KEY)[0].correction
        )

    assert_allclose(correction(OnDemand(ragged())), correction(ragged()), rtol=1e-6)


def test_a_client_on_demand_who_does_not_match_is_refused_when_drawn():
    clients = OnDemand([np.ones((2, 3)), np.ones((2, 3), "f")])
    data = fl_jax.ClientData(clients, fl_jax.CohortSampler(2, 2), batch_size=2, steps=1)
    with pytest.raises(ValueError, match="client 1 has"):
        data.cohort(0)


@pytest.mark.parametrize("values", [1, 3000])  # Small clients are joined, and large ones are not.
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_batches_hold_each_clients_own_examples_in_order(values, kind):
    def own(client, count):
        return np.tile(1000 * client + np.arange(count, dtype="f")[:, None], values)

    clients = [{"x": kind(own(client, count))} for client, count in enumerate(SIZES)]
    everyone = fl_jax.CohortSampler(len(SIZES), len(SIZES))
    data = fl_jax.ClientData(
        clients, everyone, batch_size=4, epochs=1, shuffle=False, with_mask=True
    )
    cohort = data.cohort(0)
    examples, is_real = cohort.batches
    for row in np.flatnonzero(cohort.step_mask[:, 0]):
        expected = own(client := cohort.client_ids[row], SIZES[client])
        assert np.array_equal(examples["x"][row][is_real[row]], expected)
        assert np.isin(examples["x"][row][cohort.step_mask[row]], expected).all()
    assert not examples["x"][~cohort.step_mask].any()
    assert is_real.sum() == sum(SIZES)


@pytest.mark.parametrize(("devices", "chunk"), [(1, 1), (2, 3)])
def test_ragged_clients_train_as_in_the_plain_loop_and_compile_once(compilations, devices, chunk):
    rule, sampler = fl_jax.GlobalClip(0.3), fl_jax.CohortSampler(len(SIZES), 2, seed=1)
    data = fl_jax.ClientData(ragged(), sampler, batch_size=4, epochs=2)
    algorithm = build(clipping=rule, mesh=mesh_of(devices), clients_per_chunk=chunk)
    shapes = set()
    for t in range(14):
        found = movement(algorithm, data.waves(t) if t % 3 == 2 else data.cohort(t))
        assert_allclose(found, flat(mean_update(make_params(), data.cohort(t), rule)), atol=1e-6)
        assert t == 0 or not compilations
        compilations.clear()
        shapes.add((data.cohort(t).step_mask.shape, len(sampler.draw(t)) == 0))
    assert len(shapes) >= 4
    assert any(is_empty for _, is_empty in shapes)


def test_a_ragged_cohort_may_be_changed_pickled_and_jitted():
    sampler = fl_jax.CohortSampler(len(SIZES), 10, secret=b"s" * 32)
    data, algorithm = fl_jax.ClientData(ragged(), sampler, batch_size=4, epochs=1), build()
    expected, state = movement(algorithm, data.cohort(0)), algorithm.init(make_params())
    pickled = pickle.dumps(data.cohort(0))
    assert sampler.secret not in pickled
    assert_allclose(movement(algorithm, pickle.loads(pickled)), expected)
    jitted, _ = jax.jit(algorithm.round)(state, data.cohort(0), KEY)
    assert_allclose(flat(state.params) - flat(jitted.params), expected, atol=1e-6)

    changed = data.cohort(0)
    changed.batches[1][:] *= -1
    changed.step_mask[:, 1] = False
    assert_allclose(
        movement(algorithm, changed), flat(mean_update(make_params(), changed)), atol=1e-6
    )
    copy = dataclasses.replace(data.cohort(0), batches=changed.batches, step_mask=changed.step_mask)
    assert_allclose(movement(algorithm, copy), movement(algorithm, changed), atol=1e-6)


def test_memory_follows_neither_the_padding_nor_the_longest_client():
    row = np.ones(2**14, "f")
    clients = [np.broadcast_to(row, (count, len(row))) for count in [1] * 40 + [3000]]
    data = fl_jax.ClientData(clients, fl_jax.CohortSampler(41, 41), batch_size=1, epochs=1)
    algorithm = build(lambda w, x, key: w * x.mean(), cohort_size=1, mesh=mesh_of(1))
    movement(algorithm, data.cohort(0), np.float32(0))
    tracemalloc.start()
    found = [movement(algorithm, x, np.float32(0)) for x in (data.cohort(1), data.waves(1))]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_allclose(found, 0.1 * 3040, rtol=1e-4)
    assert peak < clients[-1].nbytes / 3


@pytest.mark.parametrize("work", [{"steps": 2}, {"epochs": 1}], ids=str)
def test_a_scan_over_stacked_cohorts_is_the_loop_and_is_counted(work):
    def set_up():
        noise = fl_jax.GaussianNoise(1.0)
        plan = fl_jax.PrivacyPlan(24, 5, fl_jax.GlobalClip(0.3), noise, secret=bytes(32))
        algorithm = build(noisy_loss, plan=plan, cohort_size=None, secret=None)
        data = fl_jax.ClientData(ragged(SIZES * 2), plan.sampler(0), batch_size=8, **work)
        return plan, algorithm, data, algorithm.init(make_params())

    looped, algorithm, data, expected = set_up()
    for t in range(6):
        expected, _ = algorithm.round(expected, data.cohort(t), KEY)

    plan, algorithm, data, state = set_up()
    for start, stop in [(0, 4), (4, 6)]:
        cohorts = data.cohorts(start, stop)
        state, _ = jax.lax.scan(lambda s, cohort: algorithm.round(s, cohort, KEY), state, cohorts)
    assert_allclose(flat(state.params), flat(expected.params), atol=1e-5)
    assert plan.guarantee(delta=1e-3) == looped.guarantee(delta=1e-3)
    with pytest.raises(ValueError, match="already taken cohort"):
        algorithm.round(state, select(cohorts, 1), KEY)
    with pytest.raises(ValueError, match="stop"):
        data.cohorts(3, 3)


def test_no_clients_size_gives_the_others_the_program_for_a_single_step():
    clients = np.ones((4, 2, 1), "f")
    data = fl_jax.ClientData(clients, fl_jax.CohortSampler(4, 4), batch_size=2, epochs=1)
    assert data.cohorts(0, 1).step_mask.shape[-1] == 2
