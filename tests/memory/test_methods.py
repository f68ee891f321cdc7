"""SCAFFOLD, local layers and top-k, against a plain loop and published figures."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from numpy.testing import assert_allclose, assert_array_equal

import fl_jax
from fl_jax.execution import for_each_client
from tests.execution.loopback import run_two
from tests.federated import problem
from tests.federated.problem import KEY, flat, make_params, mesh_of
from tests.memory.plain_loop import METHODS, build, dense_cohort, error

TOLERANCE = 2e-5
SGD = {"client_optimizer": optax.sgd(0.1), "server_optimizer": optax.sgd(1.0)}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("devices", "form", "width"), [(1, "round", 3), (4, "stream", 1)])
def test_a_method_matches_the_plain_loop(method, devices, form, width):
    assert error(method, form, mesh=mesh_of(devices), clients_per_chunk=width) < TOLERANCE


def test_ragged_clients_match_it_with_few_memories_on_a_device(monkeypatch):
    monkeypatch.setattr(for_each_client, "_RECALLED_BYTES", 400)
    assert error("all", "ragged", mesh=mesh_of(4), clients_per_chunk=1) < TOLERANCE


def test_two_processes_match_it():
    program = """
import json, sys, jax
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
from tests.memory.plain_loop import error
import fl_jax
from tests.federated import problem
errors = [error("all", form) for form in ("round", "stream")]
secure = problem.build(clipping=fl_jax.GlobalClip(1.0), noise=fl_jax.SkellamNoise(1.0))
print(json.dumps([errors, problem.movement(secure, problem.make_cohort(8)).tolist()]))
"""
    results = run_two(lambda address, index: ["-c", program, address, index])
    secure = problem.build(clipping=fl_jax.GlobalClip(1.0), noise=fl_jax.SkellamNoise(1.0))
    for out, messages, status in results:
        assert status == 0, messages
        errors, moved = json.loads(out.splitlines()[-1])
        assert max(errors) < TOLERANCE
        assert_allclose(moved, problem.movement(secure, problem.make_cohort(8)), atol=1e-3)


def test_scaffold_reaches_the_optimum_that_plain_averaging_misses():
    def loss(x, batch, key):
        return batch[0] * (x - batch[1]) ** 2

    cohort = fl_jax.Cohort(np.array([[[0.5, 1]] * 5, [[2, -1]] * 5]), np.ones((2, 5)))

    def states(**options):
        algorithm = fl_jax.federated_averaging(loss, cohort_size=2, **SGD, **options)
        found = [algorithm.init(np.float32(0))]
        for _ in range(40):
            found.append(algorithm.round(found[-1], cohort, KEY)[0])
        return found

    _, one, two, *_, last = states(correction=fl_jax.Scaffold(), population=2)
    found = [one.params, one.correction, two.params, last.params, states()[-1].params]
    assert_allclose(found, [-0.256365, 0.51273, -0.461181, -0.6, -0.385005], atol=2e-6)


@pytest.mark.parametrize(
    ("method", "each"), [("local", 20 * 4), ("top_k", 5 * 8), ("scaffold", 2 * 25 * 4)]
)
def test_bytes_count_what_the_clients_send(method, each):
    algorithm = build(method)
    _, metrics = algorithm.round(algorithm.init(make_params()), dense_cohort(0)[0], KEY)
    assert (metrics.clients, metrics.bytes_sent) == (6, 6 * each)


def test_local_layers_get_no_noise_and_no_budget():
    algorithm = build("local", clipping=fl_jax.PerLayerClip(0.1), noise=fl_jax.GaussianNoise(9.0))
    cohort, start = dense_cohort(0)[0], algorithm.init(make_params())
    state, _ = algorithm.round(start, cohort, KEY)
    assert_array_equal(state.params["bias"], make_params()["bias"])
    plain, _ = build("local").round(build("local").init(make_params()), cohort, KEY)
    client = cohort.client_ids[1]
    own = algorithm.params_of(state, client)
    assert_array_equal(own["bias"], plain.clients[client].local["bias"])
    assert_array_equal(own["out"], state.params["out"])
    assert algorithm.params_of(state, 199) is state.params
    assert list(fl_jax.Diagnostics(algorithm, rounds=1)(state, cohort, KEY)) == ["hidden", "out"]


def test_batch_norms_statistics_follow_each_clients_own_data():
    layer = linen.BatchNorm(use_running_average=False, momentum=0.5)
    data = np.random.default_rng(0).normal([[[[5]]], [[[-3]]]], 2, (2, 3, 8, 4)).astype("f")
    variables, cohort = layer.init(KEY, data[0, 0]), fl_jax.Cohort(data, np.ones((2, 3)))

    def loss(variables, x, key):
        out, new = layer.apply(variables, x, mutable=["batch_stats"])
        return jnp.mean((out - 1) ** 2), {**variables, **new, "steps": 1}

    def trained(loss):
        options = {"population": 2, "has_aux": True, "local": ["batch_stats.*", "*.bias"]}
        algorithm = fl_jax.federated_averaging(loss, cohort_size=2, **SGD, **options)
        return algorithm.round(algorithm.init(variables), cohort, KEY)

    state, metrics = trained(loss)
    for client, own in enumerate(data):
        kept = state.clients[client].local
        assert_allclose(kept["batch_stats.mean"], [1 / 8, 1 / 4, 1 / 2] @ own.mean(axis=1), 1e-5)
        assert_allclose(kept["params.bias"], 1 - 0.95**3, rtol=1e-4)
    assert not state.params["batch_stats"]["mean"].any()
    assert (metrics.aux["steps"], jax.tree.leaves(metrics.aux["batch_stats"])) == (6, [])
    with pytest.raises(ValueError, match=r"batch_stats\.mean .* never change"):
        trained(lambda *arguments: (loss(*arguments)[0], {}))


def test_a_second_phase_keeps_the_memories_or_says_why_it_cannot():
    first = build("scaffold")
    state, _ = first.round(first.init(make_params()), dense_cohort(0)[0], KEY)
    later = build("scaffold", server_optimizer=optax.adam(0.1)).next_phase(state)
    assert_array_equal(flat(later[-2:]), flat(state[-2:]))
    assert problem.build().next_phase(state).clients is None
    with pytest.raises(ValueError, match="forget"):
        build("all").next_phase(state)
    larger = build("scaffold", population=201)
    with pytest.raises(ValueError, match="another person"):
        larger.next_phase(state)
    with pytest.raises(ValueError, match="another person"):
        larger.round(state, dense_cohort(1)[0], KEY)


def with_ids(*ids):
    return problem.make_cohort(len(ids), client_ids=np.array(ids))


@pytest.mark.parametrize(
    ("options", "cohort", "message"),
    [
        ({"local": ["bias"]}, problem.make_cohort(), "client_ids"),
        ({"local": ["bias"]}, with_ids(1, 2, 1), "client 1 came twice"),
        ({"local": ["*"]}, None, "leaves the server nothing"),
        ({"local": ["nothing"]}, None, "matches no"),
        ({"local": ["bias"], "freeze": ["bias"]}, None, "all frozen"),
        ({"correction": fl_jax.Scaffold()}, None, "population"),
        ({"correction": fl_jax.Scaffold(), "population": 3}, with_ids(0, 3), "beyond"),
    ],
)
def test_a_mistake_is_named(options, cohort, message):
    def take_round():
        algorithm = problem.build(**options)
        algorithm.round(algorithm.init(make_params()), cohort, KEY)

    with pytest.raises(ValueError, match=message):
        take_round()


def test_a_state_that_lost_its_memories_is_refused_and_so_is_a_jitted_round():
    algorithm = build("local")
    state = algorithm.init(make_params())
    with pytest.raises(ValueError, match="whole state"):
        algorithm.round(state._replace(clients=None), with_ids(0, 1), KEY)
    with pytest.raises(ValueError, match=r"jax\.jit"):
        jax.jit(lambda cohort: algorithm.round(state, cohort, KEY)[1])(with_ids(0, 1))
    with pytest.raises((TypeError, ValueError), match=r"jax\.jit|NotForJit"):
        jax.jit(algorithm.round)(state, with_ids(0, 1), KEY)


@pytest.mark.parametrize("counted", ["state", "memory"])
def test_a_float_is_not_stored_in_what_began_as_an_integer(counted):
    class Counter:
        def init(self, weights):
            return 0

        init_client = init

        def encode(self, update, state, key, memory):
            return update, memory + (0.6 if counted == "memory" else 1)

        def decode(self, mean, state, key):
            return mean, state + (0.6 if counted == "state" else 1)

    algorithm = fl_jax.federated_averaging(
        lambda weights, batch, key: (weights * batch).sum(),
        cohort_size=2,
        aggregator=Counter(),
        client_optimizer=optax.sgd(1),
        server_optimizer=optax.sgd(1),
    )
    data = fl_jax.ClientData([np.ones(2)] * 2, fl_jax.CohortSampler(2, 2), batch_size=1, steps=1)
    with pytest.raises(ValueError, match=f"aggregator's {counted} began as int32"):
        algorithm.round(algorithm.init(np.zeros(())), data.cohort(0), jax.random.key(0))


@pytest.mark.parametrize(
    ("options", "cap", "weights"),
    [({"weighting": "examples"}, None, [9, 6, 1, 2]), ({}, 6, [6, 6, 1, 2])],
)
def test_scaffold_weighs_its_clients_as_the_updates_are(options, cap, weights):
    users = [np.full((n, 1), x, "f") for n, x in zip([9, 6, 1, 2], [10, 7, 0, -3], strict=True)]
    plan = fl_jax.PrivacyPlan(4, 2, sampling="fixed")
    data = fl_jax.ClientData(users, plan.sampler(), batch_size=1, steps=2, weight_cap=cap)
    algorithm = fl_jax.federated_averaging(
        lambda x, batch, key: ((batch[0] - x) ** 2).sum() / 2,
        **{"plan": plan, "correction": fl_jax.Scaffold(), "mesh": mesh_of(1), **SGD, **options},
    )
    state = algorithm.init(np.zeros(1, "f"))
    for t in range(120):
        state, _ = algorithm.round(state, data.cohort(t), KEY)
        if t == 10:
            own = [state.clients[k].correction for k in range(4)]
            assert_allclose(state.correction, np.average(own, 0, weights), rtol=1e-4)
    assert_allclose(state.params, np.average([10, 7, 0, -3], 0, weights), rtol=1e-3)
    unstated = fl_jax.Cohort(np.ones((1, 1, 1, 1), "f"), [[True]], client_ids=[0], weights=[0.5])
    with pytest.raises(ValueError, match="Give the Cohort `mean_"):
        algorithm.round(state, unstated, KEY)
