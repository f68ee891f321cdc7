"""A plan states the ε of all that it has served, however that was asked of it."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import dp_accounting
import jax
import numpy as np
import optax
import pytest

import fl_jax
from tests.federated.problem import KEY, mesh_of
from tests.privacy import dense

K, S, Z, DELTA = 200, 20, 1.5, 1e-5
USERS, ZEROS = [np.ones(1, "f")] * K, np.zeros(2, "f")


def new_plan(noise=None, **options):
    noise = noise or fl_jax.GaussianNoise(Z)
    return fl_jax.PrivacyPlan(K, S, fl_jax.GlobalClip(1.0), noise, **options)


def build(plan, rate=1.0, devices=1, **options):
    return fl_jax.federated_averaging(
        lambda weights, batch, key: weights.sum() * batch[0],
        plan=plan,
        client_optimizer=optax.sgd(rate),
        server_optimizer=optax.sgd(1.0),
        mesh=mesh_of(devices),
        **options,
    )


def data_of(plan, seed=0):
    return fl_jax.ClientData(USERS, plan.sampler(seed), batch_size=1, steps=1)


def train(algorithm, cohort_of, rounds, state=None):
    state = algorithm.init(ZEROS) if state is None else state
    for _ in range(rounds):
        state, _ = algorithm.round(state, cohort_of(int(state.round)), KEY)
    return state


def by_hand(ids):
    mask = (np.arange(3 * S) < len(ids))[:, None]
    return fl_jax.Cohort(np.ones((3 * S, 1, 1), "f"), mask)


def expected(*parts):
    """Each part is (how many draws, how often each is shown, the rate)."""
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=0.002)
    for draws, times, rate in parts:
        gaussian = dp_accounting.GaussianDpEvent(Z / times**0.5)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), draws)
    return pytest.approx(accountant.get_epsilon(DELTA), rel=0.01)


def epsilon(plan, **options):
    return plan.guarantee(delta=DELTA, **options).epsilon


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampling": "fixed"},
        {"sampling": "separated", "separation": 3},
        {"noise": fl_jax.SkellamNoise(Z)},
        {"noise": fl_jax.BandedNoise(Z, (0.8, 0.6)), "separation": 2},
        {"noise": fl_jax.BLTNoise(Z, (0.9,), (0.3,))},
    ],
)
def test_one_training_has_the_guarantee_of_its_rounds(options):
    plan = new_plan(**options)
    with pytest.raises(ValueError, match="served no round"):
        epsilon(plan)
    train(build(plan), data_of(plan).cohort, 7)
    assert plan.guarantee(delta=DELTA) == new_plan(**options).guarantee(rounds=7, delta=DELTA)


def test_a_draw_that_serves_again_shows_its_clients_again():
    plan = new_plan()
    algorithm = build(plan)
    train(algorithm, data_of(plan).cohort, 6)
    state = train(algorithm, data_of(plan).cohort, 2)
    assert epsilon(plan) == expected((2, 2, 0.1), (4, 1, 0.1))
    assert epsilon(plan, rounds=5) == expected((5, 1, 0.1))
    assert epsilon(plan, rounds=6) == epsilon(plan, rounds=8) == epsilon(plan)
    train(algorithm, data_of(plan, seed=1).cohort, 3, state)
    assert epsilon(plan) == expected((2, 2, 0.1), (7, 1, 0.1))


def test_branches_of_correlated_noise_are_counted_row_by_row():
    plan = new_plan(fl_jax.BLTNoise(Z, (0.9,), (0.3,)), separation=2)
    for _ in range(2):
        train(build(plan), data_of(plan).cohort, 5)
    turns = dense.blt_matrix([0.9], [0.3], 5)[:, ::2].sum(axis=1)
    exact = dense.gaussian_epsilon(np.linalg.norm([turns, turns]) / Z, DELTA)
    assert epsilon(plan) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("secret", [None, bytes(32)])
def test_traced_rounds_count_each_time_that_they_run(secret):
    plan = new_plan(secret=secret)
    cohorts = jax.tree.map(lambda *x: np.stack(x), *map(data_of(plan).cohort, range(4)))

    def trained(rate, key):
        algorithm = build(plan, rate, devices=2)
        rounds = jax.lax.scan(
            lambda s, c: algorithm.round(s, c, key), algorithm.init(ZEROS), cohorts
        )
        return rounds[0].params

    sweep, keys = jax.jit(jax.vmap(trained)), jax.random.split(KEY, (2, 3))
    _unawaited = [sweep(np.float32([1, 2, 3]), each) for each in keys]
    assert epsilon(plan) == expected((4, 6, 0.1))


def test_a_cohort_built_by_hand_is_sampled_only_if_the_sampler_drew_it():
    plan = new_plan()
    train(build(plan), lambda t: by_hand(plan.sampler().draw(t)), 5)
    assert epsilon(plan) == expected((5, 1, 0.1))


@pytest.mark.parametrize("claim", ["none", "sampler", "sampler and round", "ClientData's"])
def test_a_cohort_that_was_drawn_once_is_sampled_once(claim):
    plan = new_plan()
    once = by_hand(plan.sampler().draw(0))
    if claim == "ClientData's":
        once = dataclasses.replace(data_of(plan).cohort(0), drawn_for=None)

    def cohort_of(t):
        claims = {"drawn_by": plan.sampler()} if "sampler" in claim else {}
        claims |= {"drawn_for": np.full(3 * S, t)} if "round" in claim else {}
        return dataclasses.replace(once, **claims)

    state = train(build(plan), cohort_of, 5)
    for asked in ({}, {"rounds": 5}, {"rounds": 6}):
        assert epsilon(plan, **asked) == expected((1, 1, 0.1), (4, 1, 1))
    train(build(later := new_plan()), data_of(later).cohort, 1, state)
    with pytest.raises(ValueError, match="other sampling"):
        epsilon(later)


@pytest.mark.parametrize("options", [{"sampling": "fixed"}, {"noise": fl_jax.SkellamNoise(Z)}])
def test_a_draw_that_serves_again_counts_in_full_where_no_proof_covers_it(options):
    plan = new_plan(**{"sampling": "poisson"} | options)
    algorithm, cohort_of = build(plan), data_of(plan).cohort
    train(algorithm, cohort_of, 2, algorithm.init(train(algorithm, cohort_of, 2).params))
    sensitivity = 2 if plan.sampling == "fixed" else 1
    exact = dense.gaussian_epsilon(4**0.5 * sensitivity / Z, DELTA)
    assert exact <= epsilon(plan) < 1.15 * exact


def test_a_resumed_training_counts_its_earlier_rounds_and_a_public_phase_none():
    first, public, after_public = new_plan(), fl_jax.PrivacyPlan(K, S), new_plan()
    state = train(build(first), data_of(first).cohort, 4)
    other_bound = dataclasses.replace(first, clipping=fl_jax.GlobalClip(2.0))
    for plan in (other_bound, pickle.loads(pickle.dumps(first))):
        train(build(plan), data_of(plan).cohort, 2, jax.device_get(state))
        assert epsilon(plan) == expected((6, 1, 0.1))
    state, algorithm = train(build(public), data_of(public).cohort, 4), build(after_public)
    train(algorithm, data_of(after_public).cohort, 2, algorithm.next_phase(state))
    assert epsilon(after_public) == expected((2, 1, 0.1))


def test_a_state_without_a_mark_resumes_and_its_rounds_need_the_users_word():
    state = train(build(first := new_plan()), data_of(first).cohort, 4)
    for resumed in [
        lambda _: state._replace(first_weights=np.uint32([5, 6, 7, 8])),  # As 0.3.0 saved it.
        lambda _: state._replace(first_weights=None),
        lambda algorithm: algorithm.next_phase(fl_jax.ServerState(*state[:3])),
    ]:
        algorithm = build(plan := new_plan())
        train(algorithm, data_of(plan).cohort, 2, resumed(algorithm))
        with pytest.raises(ValueError, match="does not show what noise"):
            epsilon(plan)
        assert epsilon(plan, rounds=6) == expected((6, 1, 0.1))


@pytest.mark.parametrize("order", [1, -1])
def test_a_plans_own_rounds_do_not_stand_in_for_anothers(order):
    first, plan = new_plan(), new_plan()
    state, algorithm = train(build(first), data_of(first).cohort, 4), build(plan)
    for rounds, start in [(1, state), (4, None)][::order]:
        train(algorithm, data_of(plan).cohort, rounds, start)
    # The two trainings may have shared their draws, or not.
    assert epsilon(plan) == expected((4, 2, 0.1), (5, 1, 0.1))


@pytest.mark.parametrize("traced", [False, True])
def test_no_plan_states_the_epsilon_of_rounds_with_another_mechanism(traced):
    loud = fl_jax.GaussianNoise(Z / 3)
    state = train(build(first := new_plan(loud)), data_of(first).cohort, 3)
    for plan in (new_plan(), new_plan()):
        algorithm, cohort_of = build(plan), data_of(plan).cohort
        take = jax.jit(algorithm.round) if traced else algorithm.round
        state, _ = take(algorithm.next_phase(state), cohort_of(int(state.round)), KEY)
        for asked in ({}, {"rounds": int(state.round)}):
            with pytest.raises(ValueError, match="other noise"):
                epsilon(plan, **asked)
        assert epsilon(plan, rounds=1) == expected((1, 1, 0.1))


def test_unseen_rounds_whose_numbers_were_lost_may_have_shared_any_draw():
    plan = new_plan()
    data, algorithm = data_of(plan), build(plan)
    state = train(build(new_plan()), lambda number: data.cohort(number + 3), 3)
    train(algorithm, data.cohort, 1, state._replace(last_cohort=None))
    train(algorithm, data.cohort, 1)
    with pytest.raises(ValueError, match="not numbered by the round"):
        epsilon(plan)


def test_unseen_rounds_that_skipped_numbers_may_have_shared_any_draw():
    plan = new_plan()
    data, algorithm = data_of(plan), build(plan)

    def later(number):
        return data.cohort(number + 100)

    train(algorithm, later, 1, train(build(new_plan()), later, 3))
    assert epsilon(plan) == expected((4, 1, S / K))
    train(algorithm, later, 3)
    with pytest.raises(ValueError, match="not numbered by the round"):
        epsilon(plan)


def test_rounds_without_noise_between_two_private_phases_leave_no_epsilon():
    plan = new_plan()
    data, private, plain = data_of(plan), build(plan), build(None, cohort_size=S)
    state = train(plain, data.cohort, 1, plain.next_phase(train(private, data.cohort, 1)))
    train(private, data.cohort, 1, private.next_phase(state))
    for options in ({}, {"rounds": 3}):
        with pytest.raises(ValueError, match="other noise"):
            epsilon(plan, **options)


def test_a_copy_has_no_secret_that_the_plan_drew():
    plan, given = new_plan(), new_plan(secret=bytes(range(32)))
    assert plan.secret not in pickle.dumps(plan)
    copies = (pickle.loads(pickle.dumps(plan)), dataclasses.replace(plan, drop_out=0.1))
    copies += (dataclasses.replace(plan, secret=plan.secret),)
    assert len({plan.secret, *(each.secret for each in copies)}) == 4
    assert new_plan(secret=plan.secret).secret == plan.secret
    assert pickle.loads(pickle.dumps(given)) == given == dataclasses.replace(given)


def test_noise_that_came_twice_and_a_derivative_leave_no_epsilon():
    given = new_plan(secret=bytes(32))
    for rate in (1.0, 0.1):
        train(build(given, rate), data_of(given).cohort, 1)
    with pytest.raises(ValueError, match="same noise twice"):
        epsilon(given)
    assert epsilon(given, rounds=1) == expected((1, 1, 0.1))
    plan = new_plan()
    jax.jacfwd(lambda rate: train(build(plan, rate), data_of(plan).cohort, 1).params)(0.1)
    with pytest.raises(ValueError, match="derivative"):
        epsilon(plan, rounds=1)


def test_a_derivative_by_the_first_weights_passes_through_init():
    def trained(first):
        algorithm = fl_jax.federated_averaging(
            lambda weights, batch, key: (weights**2).sum() / 2,
            plan=plan,
            client_optimizer=optax.sgd(0.1),
            server_optimizer=optax.sgd(1.0),
        )
        return train(algorithm, data_of(plan).cohort, 1, algorithm.init(first)).params

    plan = new_plan(sampling="fixed")
    found = jax.jacfwd(trained)(np.ones(2, "f"))
    np.testing.assert_allclose(found, 0.9 * np.eye(2), atol=1e-5)
    with pytest.raises(ValueError, match="derivative"):
        epsilon(plan)


@pytest.mark.parametrize("hide", [jax.jit, lambda f: lambda s, c, k: f(s, jax.device_put(c), k)])
def test_no_transformation_hides_where_a_cohort_came_from(hide):
    algorithm = build(plan := new_plan())
    own, state = data_of(plan).cohort(0), algorithm.init(ZEROS)

    def drawn(*sizes, **options):
        sampler = fl_jax.CohortSampler(*sizes, **options)
        return fl_jax.ClientData(USERS, sampler, batch_size=1, steps=1).cohort(0)

    for cohort, message in [
        (drawn(K, S, seed=0), "secret cohorts"),
        (drawn(K, 2 * S), "does not account for"),
        (dataclasses.replace(own, doubt="they are chapters"), "they are chapters"),
        (jax.tree.map(lambda *x: np.concatenate(x), own, own), "in this cohort twice"),
    ]:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
            jax.block_until_ready(hide(algorithm.round)(state, cohort, KEY))


def test_a_client_cannot_come_in_two_waves():
    algorithm = build(new_plan())
    wave = fl_jax.Cohort(np.ones((2, 1, 1), "f"), [[True], [False]], client_ids=[7, 7])
    algorithm.stream_round(
        algorithm.init(ZEROS), [dataclasses.replace(wave, continues=True), wave], KEY
    )
    with pytest.raises(ValueError, match="client 7 is in this cohort twice"):
        algorithm.stream_round(algorithm.init(ZEROS), [wave, wave], KEY)


def test_a_refusal_inside_a_scan_on_several_devices_is_an_error_and_no_abort():
    program = """
import fl_jax; fl_jax.use_cpu_cores(4)
import jax, numpy as np, pytest
from tests.privacy.test_served import KEY, ZEROS, build, data_of, new_plan
for devices in (2, 4):
    algorithm = build(plan := new_plan(), devices=devices)
    cohorts = jax.tree.map(lambda *x: np.stack(x), *map(data_of(plan).cohort, [0, 1, 1, 2]))
    loop = jax.jit(lambda s, c: jax.lax.scan(lambda s, c: algorithm.round(s, c, KEY), s, c))
    for _ in range(10):
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="already taken cohort"):
            jax.block_until_ready(loop(algorithm.init(ZEROS), cohorts))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


def test_memories_reach_another_plans_clients_only_on_the_users_word():
    first, other = (build(new_plan(), aggregator=fl_jax.TopK(0.5)) for _ in range(2))
    state = train(first, data_of(first.plan).cohort, 1)
    for same in (state, jax.device_get(state), copy.deepcopy(state)):
        with pytest.raises(ValueError, match="same_clients=True"):
            other.next_phase(same)
        with pytest.raises(ValueError, match="same_clients=True"):
            train(other, data_of(other.plan).cohort, 1, same)
        for kept in (first.next_phase(same), other.next_phase(same, same_clients=True)):
            assert list(kept.clients) == list(state.clients)
    assert jax.tree.structure(state) == jax.tree.structure(other.init(ZEROS))
    resumed = train(other, data_of(other.plan).cohort, 1, pickle.loads(pickle.dumps(state)))
    assert set(resumed.clients) > set(state.clients)
