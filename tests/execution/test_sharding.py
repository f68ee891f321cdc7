"""One model over several devices, from Python."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.federated.auditing.contract import Trial
from tests.execution.against_plain_loop import RULE, errors
from tests.execution.loopback import run_two
from tests.execution.sharded import (
    FOR_TRIALS,
    SPECS,
    grid,
    is_refuted,
    private_plan,
    sharded_params,
)
from tests.federated import problem
from tests.federated.problem import KEY, build, flat, make_cohort, make_params, mesh_of, movement

ON_TWO_PROCESSES = """
import sys
from fl_jax.execution import processes
processes.join(coordinator=sys.argv[1], count=2, index=int(sys.argv[2]), devices=8)
from tests.execution.sharded import check_and_print
check_and_print(4, 2)
"""
GRIDS = [(2, 2), (1, 4)]
NOBODY = fl_jax.Cohort(np.zeros((1, 1)), np.zeros((1, 1), bool))


def shard_shapes(tree):
    return [x.addressable_shards[0].data.shape for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize(("shape", "width"), [((2, 2), 1), ((2, 2), 2), ((1, 4), 1)])
def test_a_clipped_round_is_the_plain_loops(shape, width):
    mesh = grid(*shape)
    assert max(errors(mesh, width, sharded_params(mesh)).values()) < 2e-6


def test_so_it_is_on_two_processes_with_four_replicas_whose_mechanism_holds():
    results = run_two(lambda *own: ["-c", ON_TWO_PROCESSES, *own])
    assert [status for *_, status in results] == [0, 0], results[0][1]
    for out, *_ in results:
        found = json.loads(out)
        assert (found.pop("refuted"), max(found.values()) < 2e-6) == (False, True)


@pytest.mark.parametrize("shape", GRIDS)
def test_the_mechanism_and_the_audit_hold(shape):
    clauses = fl_jax.check_mechanism(private_plan(), params=FOR_TRIALS, mesh=grid(*shape))
    assert all(clause.holds for clause in clauses.values())
    assert not is_refuted(grid(*shape))


def test_the_audit_sees_too_little_noise_on_shards():
    assert is_refuted(grid(2, 2), share_of_noise=0.05)


@pytest.mark.usefixtures("fresh_programs")
def test_norms_that_are_taken_on_each_shard_are_found(monkeypatch):
    def of_one_shard(tree):
        def own(tree):
            return jnp.array([jnp.linalg.norm(x) for x in jax.tree.leaves(tree)])

        columns, whole = PartitionSpec(None, "model"), PartitionSpec()
        return jax.shard_map(own, in_specs=columns, out_specs=whole, check_vma=False)(tree)

    monkeypatch.setattr("fl_jax.privacy.clipping.layer_norms", of_one_shard)
    assert not Trial(private_plan(), params=FOR_TRIALS, mesh=grid(1, 4)).bound().holds


@pytest.mark.parametrize("is_explicit", [False, True])
def test_weights_and_all_that_mirrors_them_keep_their_sharding(is_explicit, compilations):
    mesh = jax.make_mesh((2, 2), ("model", "clients")) if is_explicit else grid(2, 2)
    specs = {"rows": ("model",), "columns": (None, "model"), "whole": ()}
    params = {
        name: jax.device_put(np.ones((8, 8), "f"), NamedSharding(mesh, PartitionSpec(*spec)))
        for name, spec in specs.items()
    }
    algorithm = build(
        lambda own, x, key: jnp.sum(x @ own["rows"] @ own["columns"] @ own["whole"]),
        server_optimizer=optax.adam(0.1),
        clipping=RULE,
        noise=fl_jax.BLTNoise(1.0, [0.9], [0.5]),
        mesh=mesh,
    )

    def cohort(number):
        data, ids = np.ones((3, 1, 2, 8), "f"), 3 * number + np.arange(3)
        return fl_jax.Cohort(data, np.ones((3, 1), bool), client_ids=ids)

    state, _ = algorithm.round(algorithm.init(params), cohort(0), KEY)
    compilations.clear()
    state, _ = algorithm.round(state, cohort(1), KEY)
    assert not compilations
    streamed, _ = algorithm.stream_round(state, [cohort(2)], KEY)
    jitted, _ = jax.jit(algorithm.round)(streamed, cohort(3), KEY)
    for each in (state, streamed, jitted):
        for tree in (each.params, optax.tree.get(each.optimizer_state, "nu"), each.privacy.buffers):
            assert shard_shapes(tree) == [(8, 4), (4, 8), (8, 8)]


def test_noise_is_the_same_on_any_mesh_and_differs_between_shards_and_leaves(monkeypatch):
    def noise_on(mesh):
        zeros = {
            name: np.zeros((64, 64 * size), "f") for name, size in zip("abcd", sizes, strict=True)
        }
        options = {"clipping": fl_jax.GlobalClip(8.0), "noise": fl_jax.GaussianNoise(1.0)}
        algorithm = build(lambda *_: 0.0, mesh=mesh, **options)
        return algorithm.round(algorithm.init(zeros), NOBODY, KEY)[0].params

    sizes = (1, 1, 2, 2)  # The last two get draws of their own.
    monkeypatch.setattr("fl_jax.privacy.gaussian._LARGE", 64 * 128)
    sharded = noise_on(grid(1, 4))
    assert_allclose(flat(sharded), flat(noise_on(mesh_of(1))), atol=1e-5)
    assert_allclose(flat(sharded), flat(noise_on(grid(2, 2))), atol=1e-5)
    shards = [x.data.ravel()[:1024] for leaf in sharded.values() for x in leaf.addressable_shards]
    assert np.abs(np.cov(shards) - np.eye(16)).max() < 0.2


def test_replicas_with_unlike_numbers_of_steps_do_not_wait_for_each_other():
    """The compiler shifts the rows with a collective permute, which spans all devices."""

    def shifted(params, batch, key):
        return problem.loss(params, jax.tree.map(lambda x: jnp.roll(x, 1, 0), batch), key)

    mesh, cohort = grid(2, 2), make_cohort(3, steps=5)
    found = movement(build(shifted, mesh=mesh), cohort, sharded_params(mesh))
    assert_allclose(found, flat(problem.mean_update(make_params(width=8), cohort)), atol=2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"freeze": "bias", "local": "out", "population": 7},
        {"aggregator": fl_jax.TopK(0.3), "clipping": RULE, "population": 7},
        {"noise": fl_jax.SkellamNoise(0.5), "clipping": RULE, "cohort_size": 7},
    ],
    ids=["local", "top_k", "skellam"],
)
def test_other_methods_give_what_one_device_does(options):
    def after_two_rounds(mesh, params):
        algorithm = build(mesh=mesh, **options)
        state = algorithm.init(params)
        for _ in range(2):
            state, _ = algorithm.round(state, make_cohort(client_ids=np.arange(7)), KEY)
        return flat(algorithm.params_of(state, 3))

    mesh = grid(2, 2)
    expected = after_two_rounds(mesh_of(1), make_params(width=8))
    assert_allclose(after_two_rounds(mesh, sharded_params(mesh)), expected, atol=1e-4)


def test_ragged_clients_train_and_are_scored():
    def outcome(mesh, params):
        algorithm = build(mesh=mesh)
        data = fl_jax.ClientData(
            clients, fl_jax.CohortSampler(5, 5, seed=0), batch_size=2, epochs=1
        )
        state, _ = algorithm.round(algorithm.init(params), data.cohort(0), KEY)
        scores = algorithm.evaluate(state, clients, errors_of, batch_size=4)
        return flat((state.params, scores))

    def errors_of(params, batch):
        return {"error": jnp.tanh(batch[0] @ params["hidden"]) @ params["out"] - batch[1]}

    rng, mesh = np.random.default_rng(0), grid(2, 2)
    clients = [(rng.random((n, 3), "f"), rng.random(n, "f")) for n in (2, 9, 4, 1, 6)]
    expected = outcome(mesh_of(1), make_params(width=8))
    assert_allclose(outcome(mesh, sharded_params(mesh)), expected, atol=1e-5)


def test_sharded_weights_on_a_mesh_without_clients_are_told_of_their_copies():
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    params = jax.device_put(
        make_params(width=8), {k: NamedSharding(mesh, x) for k, x in SPECS.items()}
    )
    with pytest.warns(UserWarning, match='an axis named "clients"'):
        build(mesh=mesh).init(params)
