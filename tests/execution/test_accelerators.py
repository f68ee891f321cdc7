"""The server's step on several devices, and what only other hardware would show."""

import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.config.files import load_config
from fl_jax.config.parts.optimizers import build_client_optimizer, build_server_optimizer
from fl_jax.execution import processes
from fl_jax.execution.placement import Placement
from tests.federated.problem import KEY, build, flat, make_cohort, make_params, mesh_of

LARGE = {"a": np.ones((3, 2**15), "f"), "b": np.ones(7, "f"), "c": np.ones(2**16 + 1, "f")}
NOBODY = fl_jax.Cohort(np.ones((1, 1), "f"), np.zeros((1, 1), bool))


def large_round(devices, server):
    return build(
        lambda params, batch, key: batch * sum(jnp.sum(x) for x in params.values()),
        server_optimizer=server,
        cohort_size=1,
        clipping=fl_jax.PerLayerClip(1.0),
        noise=fl_jax.GaussianNoise(1.0),
        secret=bytes(32),
        mesh=mesh_of(devices),
    )


def test_a_secret_gives_the_same_noise_on_any_devices():
    def noise(devices):
        algorithm, zeros = large_round(devices, optax.sgd(1.0)), jax.tree.map(np.zeros_like, LARGE)
        return flat(algorithm.round(algorithm.init(zeros), NOBODY, KEY)[0].params)

    on_one = noise(1)
    assert on_one.std() == pytest.approx(1, rel=0.01)
    for devices in (3, 4):
        assert_allclose(noise(devices), on_one, atol=2e-6)


def test_each_device_steps_a_slice_and_a_donated_state_is_used_up(compilations):
    def two_rounds(devices, donate):
        algorithm = large_round(devices, optax.lamb(0.1))
        first = algorithm.init(LARGE)
        second, _ = algorithm.stream_round(first, [], KEY, donate=donate)
        restored = algorithm.placed(jax.tree.map(np.array, second))
        compilations.clear()
        third, _ = algorithm.stream_round(restored, [], KEY, donate=donate)
        assert (compilations, first.params["a"].is_deleted()) == ([], donate)
        return third

    divided, whole = two_rounds(4, donate=True), two_rounds(1, donate=False)
    assert_allclose(flat(divided), flat(whole), atol=1e-5)
    moment = optax.tree.get(divided.optimizer_state, "mu")["a"]
    assert moment.addressable_shards[0].data.shape == (3, 2**13)
    assert divided.params["a"].is_fully_replicated


def test_a_new_learning_rate_is_the_same_program_and_takes_effect(monkeypatch):
    def programs_and_movement(client_rate, server_rate):
        rates = [f"client.learning_rate={client_rate}", f"server.learning_rate={server_rate}"]
        config = load_config("lamb_perlayer", [*rates, "server.optimizer=sgd"])
        texts.clear()
        algorithm = build(
            client_optimizer=build_client_optimizer(config.client),
            server_optimizer=build_server_optimizer(config.server, config.rounds),
            mesh=mesh_of(1),
        )
        state, _ = algorithm.stream_round(
            algorithm.init(make_params()), [make_cohort(steps=1)], KEY
        )
        return list(texts), flat(make_params()) - flat(state.params)

    def recording_jit(placement, function, **options):
        def call(*arguments):
            texts.append(jax.jit(function).lower(*arguments).as_text())
            return jit(placement, function, **options)(*arguments)

        return call

    texts, jit = [], Placement.jit
    monkeypatch.setattr(Placement, "jit", recording_jit)
    (first, slow), (second, quick) = programs_and_movement(0.1, 1), programs_and_movement(0.2, 3)
    assert first == second
    assert_allclose(quick, 6 * slow, atol=2e-6)


@pytest.mark.parametrize("clipping", [fl_jax.PerLayerClip(1.0), "own"])
def test_no_norm_or_sum_is_a_matrix_product_which_a_gpu_would_take_in_tf32(clipping):
    class Halve:
        sensitivity = 1.0

        def __call__(self, update):
            return optax.tree.scale(0.5, update)

    algorithm = build(
        lambda params, batch, key: jnp.sum(params["out"]) * jnp.sum(batch[1]),
        clipping=Halve() if clipping == "own" else clipping,
        noise=fl_jax.GaussianNoise(1.0),
        server_optimizer=optax.lamb(0.1),
        proximal=0.1,
        clients_per_chunk=2,
    )
    state = algorithm.init(make_params())
    assert "dot_general" not in jax.jit(algorithm.round).lower(state, make_cohort(), KEY).as_text()


def test_an_accelerators_chunk_grows_with_the_cohort_until_its_memory_stops_it(monkeypatch):
    def width(client_bytes, clients, memory=60e9):
        monkeypatch.setattr(Placement, "memory_bytes", memory)
        return Placement.over(mesh_of(1)).default_chunk_width(lambda: client_bytes, 0, clients)

    monkeypatch.setattr(Placement, "device", types.SimpleNamespace(platform="gpu"))
    assert width(6e9, 10**4) == 1
    assert 1 < width(1e8, 16) < width(1e8, 256) < width(1e8, 10**6) == 120
    assert width(1e8, 10**6, memory=6e9) == 12


def test_on_a_pod_that_nobody_joined_one_host_writes_and_none_caches(monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setenv("XLA_FLAGS", "")
    assert (processes.is_writer(), processes.may_cache_programs()) == (False, False)

    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: None)
    monkeypatch.setattr(processes, "_connect_gloo", lambda: None)
    monkeypatch.setattr("sys.__stdout__", None)
    processes.join(coordinator="127.0.0.1:1", count=2, index=1)
    assert processes.may_cache_programs()


def test_the_cpu_stays_available_beside_a_chosen_accelerator():
    script = "import jax, fl_jax; fl_jax.use_cpu_cores(); print(jax.config.jax_platforms)"
    chosen = os.environ | {"JAX_PLATFORMS": "cuda"}
    assert subprocess.check_output([sys.executable, "-c", script], env=chosen) == b"cuda,cpu\n"
