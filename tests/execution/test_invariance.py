"""Devices, chunks, waves and padding change how a round is computed, never what."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import fl_jax
from tests.federated.problem import (
    KEY,
    build,
    flat,
    make_cohort,
    make_params,
    mesh_of,
    movement,
    noisy_loss,
    select,
)

RULE = fl_jax.PerLayerClip(0.11)
COHORT = make_cohort(clients=11, steps=4)


def private(**options):
    return build(noisy_loss, clipping=RULE, noise=fl_jax.GaussianNoise(0.1), **options)


@pytest.fixture(scope="module")
def expected():
    return movement(private(mesh=mesh_of(1), clients_per_chunk=1), COHORT)


@pytest.mark.parametrize(("devices", "chunk"), [(1, 4), (1, 64), (2, 1), (2, 5), (3, 2), (4, None)])
def test_devices_and_chunks(expected, devices, chunk):
    algorithm = private(mesh=mesh_of(devices), clients_per_chunk=chunk)
    assert_allclose(movement(algorithm, COHORT), expected, atol=1e-6)


@pytest.mark.parametrize("devices", [1, 4])
def test_waves_of_any_size(expected, devices):
    waves = (select(COHORT, part) for part in np.split(np.arange(11), [1, 6, 6]))
    assert_allclose(movement(private(mesh=mesh_of(devices)), waves), expected, atol=1e-6)


@pytest.mark.parametrize("devices", [1, 4])
def test_clients_whose_steps_span_waves(expected, devices):
    def steps(cohort, part, continues):
        return dataclasses.replace(jax.tree.map(lambda x: x[:, part], cohort), continues=continues)

    first, rest = select(COHORT, slice(3)), select(COHORT, slice(3, None))
    waves = [steps(first, [0], True), steps(first, [1], True), steps(first, [2, 3], False), rest]
    algorithm = private(mesh=mesh_of(devices))
    assert_allclose(movement(algorithm, waves), expected, atol=1e-6)
    with pytest.raises(ValueError, match="last wave"):
        movement(algorithm, waves[:1])
    with pytest.raises(ValueError, match="same client_ids"):
        movement(algorithm, [waves[0], dataclasses.replace(waves[2], client_ids=[5, 6, 7])])


def test_streamed_metrics_equal_whole_ones():
    algorithm = private()
    state = algorithm.init(make_params())
    _, whole = algorithm.round(state, COHORT, KEY)
    _, streamed = algorithm.stream_round(state, [select(COHORT, [k]) for k in range(11)], KEY)
    assert_allclose(flat(streamed), flat(whole), rtol=1e-6)


@pytest.mark.parametrize("chunk", [1, 3])
def test_padding_of_nan_anywhere_and_any_order_of_clients(expected, chunk):
    rng = np.random.default_rng(0)
    rows, columns = rng.permutation(17)[:11], np.sort(rng.permutation(9)[:4])

    def padded(x, fill):
        room = np.full((17, 9, *x.shape[2:]), fill, x.dtype)
        room[np.ix_(rows, columns)] = x
        return room

    ids = np.zeros(17, int)
    ids[rows] = np.arange(11)
    batches = jax.tree.map(lambda x: padded(x, np.nan), COHORT.batches)
    cohort = fl_jax.Cohort(batches, padded(COHORT.step_mask, False), client_ids=ids)
    assert_allclose(movement(private(clients_per_chunk=chunk), cohort), expected, atol=1e-6)


MESHES = {
    "explicit": lambda: jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,)),
    "two axes": lambda: jax.make_mesh((2, 2), ("a", "b")),
    "plain": lambda: Mesh(np.array(jax.devices()[2:]), ("x",)),
}


@pytest.mark.parametrize("make", MESHES.values(), ids=MESHES)
@pytest.mark.parametrize("is_current", [False, True])
def test_any_mesh_with_a_vmapped_convolution(make, is_current):
    def convolved(kernel, batch, key):
        return jnp.mean(jax.lax.conv(batch[0][None], kernel, (1,), "SAME") ** 2)

    kernel = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")
    cohort = select(COHORT, slice(8))
    expected = movement(build(convolved, mesh=mesh_of(1)), cohort, kernel)
    mesh = make()
    algorithm = build(convolved, mesh=mesh, clients_per_chunk=2)
    cohort = jax.device_put(cohort, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    kernel = jax.device_put(kernel, NamedSharding(mesh, PartitionSpec()))
    with jax.set_mesh(mesh if is_current else None):
        assert_allclose(movement(algorithm, cohort, kernel), expected, atol=1e-6)
        assert_allclose(movement(algorithm, [cohort], kernel), expected, atol=1e-6)
        state, _ = jax.jit(algorithm.round)(algorithm.init(kernel), cohort, KEY)
        assert_allclose(flat(kernel) - flat(state.params), expected, atol=1e-6)


def test_a_private_round_is_traced_under_the_users_current_mesh():
    plan = fl_jax.PrivacyPlan(8, 4, fl_jax.GlobalClip(0.1), fl_jax.GaussianNoise(1.0))
    data = fl_jax.ClientData(np.ones((8, 3, 4), "f"), plan.sampler(0), batch_size=2, steps=1)
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("clients", "model"))):
        algorithm = fl_jax.federated_averaging(
            lambda params, batch, key: jnp.mean((batch @ params) ** 2),
            plan=plan,
            client_optimizer=optax.sgd(0.1),
            server_optimizer=optax.sgd(1.0),
            mesh=mesh,
        )
        first, cohorts = algorithm.init(jnp.ones((4, 4))), data.cohorts(0, 2)
        last, _ = jax.lax.scan(lambda state, x: algorithm.round(state, x, KEY), first, cohorts)
    assert last.round == 2
    assert plan.guarantee(delta=1e-5).epsilon == plan.guarantee(rounds=2, delta=1e-5).epsilon


def test_memory_follows_the_chunk_and_one_all_reduce_ends_the_round():
    algorithm = build(
        lambda params, batch, key: jnp.sum(jnp.sin(params * batch)),
        client_optimizer=optax.sgd(0.1),
        clipping=RULE,
        clients_per_chunk=2,
    )
    state = algorithm.init(np.ones(100_000, "float32"))

    def compiled(clients):
        cohort = fl_jax.Cohort(np.ones((clients, 2), "float32"), np.ones((clients, 2), bool))
        return jax.jit(algorithm.round).lower(state, cohort, KEY).compile()

    small, large = compiled(16), compiled(1600)
    memory = [program.memory_analysis().temp_size_in_bytes for program in (small, large)]
    assert memory[1] < 1.05 * memory[0]
    assert len(re.findall(r"f32\[100000\].* all-reduce\(", large.as_text())) == 1
