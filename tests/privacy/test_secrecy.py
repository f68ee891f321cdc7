"""From Python, the README's calls are safe as they stand."""

import copy
import dataclasses
import itertools
import os
import pickle
import subprocess
import sys

import dp_accounting
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fl_jax
from tests.execution.loopback import run_two

USERS = [np.ones(1, "float32")] * 200
ZEROS, KEY = np.zeros(10_000, "float32"), jax.random.key(0)
CLIPPING, NOISE = fl_jax.GlobalClip(0.5), fl_jax.GaussianNoise(1.5)
NOBODY = fl_jax.Cohort(np.ones((1, 1, 1), "float32"), np.zeros((1, 1), bool))


def new_plan(noise=NOISE, **options):
    return fl_jax.PrivacyPlan(200, 20, CLIPPING, noise, **options)


def build(**options):
    return fl_jax.federated_averaging(
        lambda weights, batch, key: weights[0] * batch[0],
        client_optimizer=optax.sgd(1.0),
        server_optimizer=optax.sgd(1.0),
        mesh=jax.make_mesh((1,), ("d",), devices=jax.devices()[:1]),
        **options,
    )


def data_of(sampler):
    return fl_jax.ClientData(USERS, sampler, batch_size=1, steps=1)


def noise_of(algorithm, state=None, key=KEY):
    state = algorithm.init(ZEROS) if state is None else state
    return np.asarray(algorithm.round(state, NOBODY, key)[0].params - state.params)


def assert_independent(*noises):
    for one, other in itertools.combinations(noises, 2):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.06


def cohorts(sampler):
    return [sampler.draw(t).tolist() for t in range(3)]


@pytest.fixture(scope="module")
def algorithm():
    return build(plan=new_plan(secret=bytes(range(32))))


def test_the_secret_comes_from_the_system_and_not_from_a_seed():
    script = (
        "import random, numpy, fl_jax as f; random.seed(0); numpy.random.seed(0);"
        "print(f.PrivacyPlan(9, 3, f.GlobalClip(1), f.GaussianNoise(1)).secret.hex())"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert (first != second, len(first.strip())) == (True, 64)


def test_only_the_same_secret_repeats_the_noise_and_the_cohorts(algorithm):
    plan = algorithm.plan
    again, other = new_plan(secret=plan.secret), new_plan()
    assert cohorts(plan.sampler(seed=0)) == cohorts(again.sampler()) != cohorts(other.sampler())
    assert cohorts(plan.sampler(seed=0)) != cohorts(plan.sampler(seed=1))
    assert_array_equal(noise_of(algorithm), noise_of(build(plan=again)))
    assert_independent(noise_of(algorithm), noise_of(build(plan=other)))


def test_trainings_from_one_plan_share_no_noise_and_its_secret_repeats_the_first():
    plan = new_plan()
    first, second = noise_of(build(plan=plan)), noise_of(build(plan=plan))
    assert_independent(
        first, second, noise_of(build(plan=dataclasses.replace(plan, population=99)))
    )
    assert_array_equal(first, noise_of(build(plan=new_plan(secret=plan.secret))))


def test_plans_and_samplers_with_other_secrets_are_not_equal():
    """Or a cache that is keyed on one, as `jax.jit`'s is, would hand out another's secret."""
    one, other = new_plan(), new_plan()
    assert one == new_plan(secret=one.secret) != other
    assert one.sampler() == one.sampler() != other.sampler()


def test_processes_whose_samplers_differ_are_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    gathered = "jax.experimental.multihost_utils.process_allgather"
    monkeypatch.setattr(gathered, lambda own: np.stack([own, own + 1]))
    with pytest.raises(fl_jax.UsageError, match="different secrets: build the sampler"):
        data_of(fl_jax.CohortSampler(200, 20)).waves(0)


def test_without_a_plan_too():
    def noise(**secret):
        return noise_of(build(cohort_size=20, clipping=CLIPPING, noise=NOISE, **secret))

    assert_independent(noise(), noise())
    assert_array_equal(noise(secret=bytes(32)), noise(secret=bytes(32)))


def test_without_noise_the_seed_alone_decides():
    expected = cohorts(fl_jax.CohortSampler(200, 20, seed=3))
    for noise in (None, fl_jax.GaussianNoise(0)):
        assert cohorts(new_plan(noise).sampler(seed=3)) == expected


def test_another_key_start_round_or_amount_of_noise_shares_none_of_it(algorithm):
    trained, _ = algorithm.round(algorithm.init(ZEROS), NOBODY, KEY)
    louder = dataclasses.replace(algorithm.plan, noise=fl_jax.GaussianNoise(3.0))
    assert_independent(
        noise_of(algorithm),
        noise_of(algorithm, key=jax.random.key(1)),
        noise_of(algorithm, algorithm.init(trained.params)),
        noise_of(algorithm, algorithm.next_phase(trained)),
        noise_of(build(plan=louder)),
    )


@pytest.mark.parametrize("secret", [b"short", "0" * 32, 7, bytes(33)])
def test_a_secret_is_32_bytes(secret):
    with pytest.raises(ValueError, match="32 random bytes"):
        new_plan(secret=secret)
    with pytest.raises(ValueError, match="32 random bytes"):
        build(cohort_size=1, secret=secret)


def test_no_secret_or_key_is_in_a_repr_a_state_or_a_users_compiled_program(algorithm):
    plan, state = algorithm.plan, algorithm.init(ZEROS)
    sampler = plan.sampler()
    closed_over = jax.jit(lambda: algorithm.round(state, NOBODY, KEY)[0].params)
    assert_allclose(closed_over(), noise_of(algorithm), atol=1e-6)
    shown = repr([plan, sampler, data_of(sampler).cohort(0), vars(algorithm), state])
    text = (shown + closed_over.lower().as_text()).lower()
    for secret in (
        plan.secret,
        sampler.secret,
        jax.random.key_data(algorithm.noise_keys.of_round(state, KEY)).tobytes(),
    ):
        word = str(np.frombuffer(secret, np.uint32)[0])
        assert not any(form in text for form in (secret.hex(), repr(secret)[2:-1].lower(), word))


@pytest.mark.parametrize("numbers", [[0, 0], [0, 1, 0], [1000, 1000]])
@pytest.mark.parametrize("way", ["round", "waves", "device_put", "jit", "scan"])
def test_a_cohort_that_comes_again_is_refused(algorithm, numbers, way):
    data = data_of(algorithm.plan.sampler())

    def train(numbers):
        state = algorithm.init(ZEROS)
        if way == "scan":  # The state is thrown away, and the check must stay.
            stacked = jax.tree.map(lambda *x: np.stack(x), *map(data.cohort, numbers))
            return jax.lax.scan(lambda s, c: algorithm.round(s, c, KEY), state, stacked)[0].params
        for number in numbers:
            if way == "waves":
                state, _ = algorithm.stream_round(state, data.waves(number), KEY)
            else:
                take = jax.jit(algorithm.round) if way == "jit" else algorithm.round
                place = jax.device_put if way == "device_put" else lambda cohort: cohort
                state, _ = take(state, place(data.cohort(number)), KEY)
        return state.params

    if numbers == [0, 0]:
        assert np.isfinite(train([1, 5])).all()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="already taken cohort"):
        np.asarray(train(numbers))


def test_a_cohort_of_everybody_or_one_without_noise_may_come_again():
    for plan in (fl_jax.PrivacyPlan(200, 200, CLIPPING, NOISE), new_plan(None)):
        algorithm, cohort = build(plan=plan), data_of(plan.sampler()).cohort(0)
        state, _ = algorithm.round(algorithm.init(ZEROS), cohort, KEY)
        assert algorithm.round(state, cohort, KEY)[0].round == 2


def test_a_cohort_out_of_turn_or_from_a_known_seed_is_refused(algorithm):
    known = data_of(fl_jax.CohortSampler(200, 20, seed=0)).cohort(0)
    with pytest.raises(ValueError, match="secret cohorts"):
        algorithm.round(algorithm.init(ZEROS), known, KEY)
    separated = build(plan=new_plan(sampling="separated", separation=4))
    with pytest.raises(ValueError, match="break the separation"):
        separated.round(separated.init(ZEROS), data_of(separated.plan.sampler()).cohort(1), KEY)


def test_a_sampler_with_a_guessable_seed_states_the_epsilon_of_known_cohorts():
    asked = {"rounds": 50, "delta": 1e-5}
    known = fl_jax.CohortSampler(200, 20, seed=0)
    turns = np.bincount(np.concatenate([known.draw(t) for t in range(51)])).max()
    expected = dp_accounting.get_epsilon_gaussian(1.5 / np.sqrt(turns), 1e-5)
    assert known.guarantee(NOISE, **asked).epsilon == pytest.approx(expected)
    for options in ({}, {"seed": 2**127 + 12345}, {"seed": 0, "secret": bytes(range(32))}):
        secret = fl_jax.CohortSampler(200, 20, **options)
        assert secret.guarantee(NOISE, **asked) == new_plan().guarantee(**asked)
    assert cohorts(fl_jax.CohortSampler(200, 20)) != cohorts(fl_jax.CohortSampler(200, 20))


def test_a_clipping_rule_that_could_mix_clients_is_refused():
    class Mixing:
        sensitivity = 1.0

        def __call__(self, update):
            return jax.pure_callback(np.flip, update, update, vmap_method="expand_dims")

    with pytest.raises(ValueError, match="calls back"):
        build(cohort_size=2, clipping=Mixing(), noise=NOISE).init(ZEROS)


def test_a_secret_gives_the_cohorts_that_stored_runs_have_had():
    clipping, noise = fl_jax.GlobalClip(1.0), fl_jax.GaussianNoise(1.0)
    plan = fl_jax.PrivacyPlan(100, 4, clipping, noise, secret=bytes(32))
    assert plan.sampler().draw(0).tolist() == [10, 15, 36, 44, 50, 63, 68, 83, 95]


def noise_at(rate, plan=None):
    """Of a round in which the one client's update is 0 × rate."""
    algorithm = fl_jax.federated_averaging(
        lambda weights, batch, key: 0 * weights[0],
        plan=plan or new_plan(),
        client_optimizer=optax.sgd(rate),
        server_optimizer=optax.sgd(1.0),
    )
    somebody = dataclasses.replace(NOBODY, step_mask=np.ones((1, 1), bool))
    return algorithm.round(algorithm.init(ZEROS), somebody, KEY)[0].params


def test_a_round_that_is_taken_again_in_any_way_gets_other_noise():
    plan = new_plan()
    algorithm = build(plan=plan)
    state = algorithm.init(ZEROS)
    copies = (
        pickle.loads(pickle.dumps(plan)),
        pickle.loads(pickle.dumps(plan)),
        copy.deepcopy(plan),
    )
    closed_over = jax.jit(lambda: algorithm.round(state, NOBODY, KEY)[0].params)
    streamed = jax.jit(lambda: algorithm.stream_round(state, [], KEY)[0].params)
    assert_independent(
        *(noise_of(algorithm, start) for start in (state, state, None)),
        *(noise_of(build(plan=each)) for each in copies),
        *(call() for call in (closed_over, streamed) * 2),
    )


@pytest.mark.parametrize("sweep", ["vmap", "jit", "map", "jit of vmap"])
def test_a_traced_sweep_gives_each_training_its_own_noise(sweep):
    jitted, plan = jax.jit(noise_at), new_plan()
    sweeps = {
        "vmap": jax.vmap(noise_at),
        "jit": lambda rates: list(map(jitted, rates)),
        "map": lambda rates: jax.lax.map(noise_at, rates),
        "jit of vmap": jax.jit(jax.vmap(lambda rate: noise_at(rate, plan))),
    }
    assert_independent(*np.asarray(sweeps[sweep](np.float32([1, 2, 3]))))


def test_a_forked_process_does_not_count_as_its_parent_does(monkeypatch):
    plan = new_plan()
    first = noise_of(build(plan=new_plan(secret=plan.secret)))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert_independent(first, noise_of(build(plan=plan)))


def test_a_jobs_processes_share_noise_only_where_they_train_one_model(tmp_path):
    program = """
import sys, jax, numpy, optax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
import fl_jax
from tests.privacy.test_secrecy import KEY, NOBODY, ZEROS, new_plan

def noise(plan, devices):
    algorithm = fl_jax.federated_averaging(
        lambda weights, batch, key: weights[0] * batch[0],
        plan=plan,
        client_optimizer=optax.sgd(1.0),
        server_optimizer=optax.sgd(1.0),
        mesh=jax.make_mesh((len(devices),), ("d",), devices=devices),
    )
    state, _ = algorithm.round(algorithm.init(ZEROS), NOBODY, KEY)
    return state.params.addressable_data(0)

together = [noise(plan, jax.devices()) for plan in (new_plan(), new_plan())]
numpy.save(sys.argv[3], [*together, noise(new_plan(), jax.local_devices())])
"""
    results = run_two(lambda address, index: ["-c", program, address, index, tmp_path / index])
    assert [status for *_, status in results] == [0, 0], results
    first, second = (np.load(tmp_path / f"{index}.npy") for index in "01")
    assert_array_equal(first[:2], second[:2])
    assert_independent(*first, second[2])
