import dataclasses
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import fl_jax
from tests.federated.problem import (
    KEY,
    build,
    flat,
    gradient,
    local_update,
    loss,
    make_cohort,
    make_params,
    mean_update,
    movement,
    noisy_loss,
    rules,
    select,
)

BOUND = 0.11


@pytest.mark.parametrize("rule", [None, *rules(BOUND)], ids=str)
def test_three_rounds_equal_a_float64_loop(rule):
    algorithm, expected = build(clipping=rule), make_params()
    state = algorithm.init(expected)
    for seed in range(3):
        cohort = make_cohort(seed=seed)
        state, metrics = algorithm.round(state, cohort, KEY)
        mean = mean_update(expected, cohort, rule)
        expected = {name: expected[name] - mean[name] for name in mean}
        assert rule is None or 0 < metrics.clipped < metrics.clients
    assert_allclose(flat(state.params), flat(expected), atol=1e-6)
    assert state.round == 3


def test_fedprox_pulls_towards_the_server():
    cohort = make_cohort()
    expected = flat(mean_update(make_params(), cohort, proximal=3.0))
    assert_allclose(movement(build(proximal=3.0), cohort), expected, atol=1e-6)
    assert not np.allclose(expected, flat(mean_update(make_params(), cohort)), atol=1e-4)


def test_three_clients_of_an_expected_eight_are_divided_by_eight():
    cohort = make_cohort(clients=3)
    total = sum(flat(local_update(make_params(), cohort, client)) for client in range(3))
    assert_allclose(movement(build(cohort_size=8), cohort), total / 8, atol=1e-6)


@pytest.mark.parametrize(
    ("client", "server"),
    [
        (optax.adam(0.01), optax.lamb(0.01)),
        (optax.sgd(optax.linear_schedule(0.1, 0, 4), momentum=0.9), optax.yogi(0.01)),
    ],
)
def test_any_optimizers_and_a_fresh_one_for_each_client(client, server):
    params, cohort = make_params(), make_cohort(clients=3)
    mean = optax.tree.zeros_like(params)
    for k in range(3):
        local, local_state = params, client.init(params)
        for step in np.flatnonzero(cohort.step_mask[k]):
            grad = gradient(jax.device_get(local), *(part[k, step] for part in cohort.batches))
            updates, local_state = client.update(grad, local_state, local)
            local = optax.apply_updates(local, updates)
        mean = optax.tree.add_scale(mean, 1 / 8, optax.tree.sub(params, local))
    updates, _ = server.update(mean, server.init(params), params)
    algorithm = build(client_optimizer=client, server_optimizer=server)
    assert_allclose(movement(algorithm, cohort), -flat(updates), atol=1e-5)


def test_a_client_optimizer_may_ask_for_the_loss():
    algorithm = build(
        lambda params, batch, key: jnp.sum((params - batch) ** 2),
        client_optimizer=optax.polyak_sgd(),
        cohort_size=1,
    )
    cohort = fl_jax.Cohort(np.ones((1, 1, 2), "float32"), np.ones((1, 1), bool))
    # Polyak's step is loss / ‖gradient‖² = 1/4, and the gradient is −2.
    assert_allclose(movement(algorithm, cohort, np.zeros(2, "float32")), [-0.5, -0.5])


def test_metrics_are_summed_over_real_steps():
    def with_metrics(params, batch, key):
        return 0 * loss(params, batch, key) + batch[1][0], {"rows": 4, "x": batch[0].sum(axis=0)}

    algorithm, cohort = build(with_metrics, has_aux=True), make_cohort()
    cohort.step_mask[2] = False
    _, metrics = algorithm.round(algorithm.init(make_params()), cohort, KEY)
    x, y = (part[cohort.step_mask] for part in cohort.batches)
    assert (metrics.steps, metrics.clients, metrics.aux["rows"]) == (len(x), 6, 4 * len(x))
    assert_allclose(metrics.aux["x"], x.sum(axis=(0, 1)), rtol=1e-5)
    assert_allclose(metrics.loss, y[:, 0].mean(), rtol=1e-5)


def test_identical_clients_and_steps_draw_different_masks():
    def masked_sum(params, batch, key):
        return jnp.sum(params * batch * jax.random.bernoulli(key, 0.5, params.shape))

    algorithm = build(
        masked_sum, client_optimizer=optax.sgd(1.0), cohort_size=1, clients_per_chunk=2
    )
    cohort = fl_jax.Cohort(np.ones((8, 2), "float32"), np.ones((8, 2), bool))
    kept = movement(algorithm, cohort, np.zeros(4000, "float32"))
    assert kept.var() == pytest.approx(16 / 4, rel=0.1)  # Binomial; any shared key doubles it.


def test_round_works_inside_jit_and_scan():
    algorithm = build(noisy_loss, clipping=fl_jax.GlobalClip(BOUND), noise=fl_jax.GaussianNoise(1))
    cohorts = [make_cohort(seed=seed) for seed in range(3)]
    expected = algorithm.init(make_params())
    for cohort in cohorts:
        expected, _ = algorithm.round(expected, cohort, KEY)

    @jax.jit
    def train(params, cohorts):
        step = lambda state, cohort: algorithm.round(state, cohort, KEY)  # noqa: E731
        return jax.lax.scan(step, algorithm.init(params), cohorts)

    state, _ = train(make_params(), jax.tree.map(lambda *x: np.stack(x), *cohorts))
    assert_allclose(flat(state.params), flat(expected.params), atol=1e-6)


def test_no_round_invalidates_what_the_caller_holds():
    params, algorithm = jax.tree.map(jnp.asarray, make_params()), build()
    state = algorithm.init(params)
    algorithm.round(state, make_cohort(), KEY)
    algorithm.stream_round(state, [make_cohort()], KEY)
    assert_allclose(flat(params), flat(make_params()))
    assert_allclose(flat(state.params), flat(make_params()))


def test_later_rounds_compile_nothing(compilations):
    algorithm = build(lambda p, b, k: (p["w"] - b[1].mean()) ** 2, server_optimizer=optax.adam(0.1))
    state, _ = algorithm.round(algorithm.init({"w": 0.0}), make_cohort(), KEY)
    assert compilations
    compilations.clear()
    for seed in range(3):
        state, _ = algorithm.round(state, make_cohort(seed=seed), KEY)
    assert compilations == []


def test_the_loss_is_traced_for_the_first_round_alone():
    chex.clear_trace_counter()
    # Once for the shapes of its metrics, and once for its gradient.
    algorithm = build(chex.assert_max_traces(loss, n=2), clipping=fl_jax.PerLayerClip(BOUND))
    state = algorithm.init(make_params())
    for seed in range(3):
        state, _ = algorithm.stream_round(state, [make_cohort(seed=seed)] * 2, KEY)
    assert state.round == 3


def test_half_precision_weights_keep_their_type():
    params = optax.tree.cast(make_params(), jnp.bfloat16)
    algorithm = build(server_optimizer=optax.adam(0.1), clipping=fl_jax.PerLayerClip(BOUND))
    before = algorithm.init(params)
    after, _ = algorithm.round(before, make_cohort(), KEY)
    assert jax.tree.map(lambda x: x.dtype, after) == jax.tree.map(lambda x: x.dtype, before)


def test_noise_without_clipping_is_refused():
    with pytest.raises(ValueError, match="noise needs clipping"):
        build(noise=fl_jax.GaussianNoise(1.0))


@pytest.mark.parametrize(
    "params",
    [
        {"params": {"w": np.ones(2)}, "batch_stats": {"mean": np.zeros(2)}},
        nnx.state(nnx.BatchNorm(2, rngs=nnx.Rngs(0))),
        {"norm": {name: np.ones(2) for name in ("scale", "bias", "mean", "var")}},
        {"w": np.ones(2), "count": np.zeros(2, int)},
    ],
    ids=["linen", "nnx", "plain dict", "integer"],
)
def test_state_that_would_bypass_clipping_is_refused(params):
    with pytest.raises(ValueError, match="clipping"):
        build().init(params)


@pytest.mark.parametrize("freeze", [[], ["drop.*"]])
def test_dropouts_own_random_state_is_refused_even_if_frozen(freeze):
    params = {"w": np.ones(2), "drop": nnx.state(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))}
    with pytest.raises(ValueError, match="the loss's key"):
        build(freeze=freeze).init(params)


@pytest.mark.parametrize("has_aux", [False, True])
def test_a_loss_that_returns_running_statistics_is_refused(has_aux):
    algorithm = build(lambda *a: (loss(*a), {"batch_stats": a[1][0].mean()}), has_aux=has_aux)
    with pytest.raises(ValueError, match="BatchNorm"):
        movement(algorithm, make_cohort())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step_mask": np.ones(7, bool)}, "step_mask"),
        ({"batches": select(make_cohort(), slice(5)).batches}, r"batches\[0\]"),
        ({"weights": np.ones(3)}, "weights"),
        ({"client_ids": np.ones(7)}, "integers"),
        ({"continues": True}, "stream_round"),
    ],
)
def test_a_malformed_cohort_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        movement(build(), dataclasses.replace(make_cohort(), **change))


def test_importing_the_round_is_light_and_starts_no_backend():
    script = (
        "import sys, fl_jax, jax; fl_jax.federated_averaging;"
        "jax.config.update('jax_num_cpu_devices', 3);"
        "heavy = {'flax', 'orbax', 'omegaconf', 'tensorflow_datasets', 'dp_accounting'};"
        "print(heavy & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_schedule_scales_every_step_of_its_round(streamed):
    def momentum(rate):
        return optax.sgd(rate, momentum=0.5)

    schedule = optax.linear_schedule(1.0, 0.0, transition_steps=4)
    algorithm, cohort = (
        build(client_optimizer=momentum(0.02), client_schedule=schedule),
        make_cohort(),
    )
    state = algorithm.init(make_params())
    for factor in (1, 0.75, 0.5):
        before = jax.device_get(state.params)
        expected = movement(build(client_optimizer=momentum(0.02 * factor)), cohort, before)
        run, given = (algorithm.stream_round, [cohort]) if streamed else (algorithm.round, cohort)
        state, _ = run(state, given, KEY)
        assert_allclose(flat(before) - flat(state.params), expected, atol=1e-6)
