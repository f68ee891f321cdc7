import dataclasses

import jax
import numpy as np
import optax
import pytest

import fl_jax
from fl_jax.config.parts.optimizers import build_direction, build_optimizer
from fl_jax.config.settings import Server
from fl_jax.federated.builder import central_training
from tests.federated import problem
from tests.federated.problem import KEY, build, make_cohort, make_params, mesh_of, select

BOUND, ROUNDS = 0.15, 50


def norm(x):
    return np.linalg.norm(np.ravel(x))


def local_gradients(params, cohort, client):
    local, found = {name: value.astype(float) for name, value in params.items()}, []
    for step in np.flatnonzero(cohort.step_mask[client]):
        grad = problem.gradient(local, *(part[client, step] for part in cohort.batches))
        rate = problem.LOCAL_RATE * min(1, problem.LOCAL_CLIP / norm(problem.flat(grad)))
        local = {name: local[name] - rate * grad[name] for name in local}
        found.append(grad)
    return found


def by_hand(params, cohort, redrawn, rule, name, multiplier, noisy_mean):
    clients = range(len(cohort.step_mask))
    steps, again = (
        [[grad[name] for grad in local_gradients(params, draw, k)] for k in clients]
        for draw in (cohort, redrawn)
    )
    updates = [problem.local_update(params, cohort, k) for k in clients]
    clipped = [problem.clipped(update, rule) for update in updates]
    before, after = (np.array([norm(x[name]) for x in part]) for part in (updates, clipped))
    gradient = [np.mean([norm(g) for g in own]) for own in steps]
    largest = max(norm(g) for own in steps for g in own)
    first, second = (np.array([norm(sum(own)) for own in draw]) for draw in (steps, again))
    intra = np.mean((first - second) ** 2) / 2
    inter = max(np.var((first + second) / 2, ddof=1) - intra / 2, 0)
    size = params[name].size
    if isinstance(rule, fl_jax.GlobalClip):
        bound = BOUND * norm(after) / norm([problem.flat(x) for x in clipped])
    else:
        bound = BOUND * np.sqrt(size / 25 if rule.split == "dim" else 1 / 3)
    signal, noise = norm(sum(x[name] for x in clipped)) / 8, multiplier * BOUND * size**0.5 / 8
    trust = norm(params[name]) / norm(noisy_mean[name])
    bias = cohort.step_mask.sum(axis=1).mean() / ROUNDS * largest**2 / bound**2
    return {
        "gradient_norm": np.mean(gradient),
        "gradient_norm_std": np.std(gradient),
        "largest_gradient_norm": largest,
        "update_norm": before.mean(),
        "update_norm_std": before.std(),
        "clipped_share": np.mean(after < 0.9999 * before),
        "clipping_factor": np.mean(after / before),
        "size": size,
        "bound": bound,
        "weight_norm": norm(params[name]),
        "signal_norm": signal,
        "noise_norm": noise,
        "signal_to_noise": signal / noise,
        "trust_ratio": trust,
        "psi_intra": intra,
        "psi_inter": inter,
        "dp_noise_term": (BOUND * multiplier / 8) ** 2 * trust**2 * size,
        "clipping_bias_term": bias,
        "variance_term": bias * trust**2 * (intra + inter),
    }


@pytest.mark.parametrize(
    ("rule", "devices", "chunk"),
    [
        (fl_jax.GlobalClip(BOUND), 1, 3),
        (fl_jax.PerLayerClip(BOUND, "dim", "rescale"), 4, 1),
        (fl_jax.PerLayerClip(BOUND, "uniform", "cap"), 2, 2),
    ],
)
def test_every_figure_equals_a_plain_loop(rule, devices, chunk):
    params, cohort, noise = make_params(), make_cohort(), fl_jax.GaussianNoise(0.5)
    x, y = cohort.batches
    redrawn = dataclasses.replace(cohort, batches=(x[:, ::-1], y[:, ::-1]))
    algorithm = build(clipping=rule, noise=noise, mesh=mesh_of(devices), clients_per_chunk=chunk)
    state = algorithm.init(params)
    # The second draw comes in two waves, and in another order.
    named = dataclasses.replace(redrawn, client_ids=np.arange(7))
    waves = [select(named, [6, 2, 4]), select(named, [0, 5, 1, 3])]
    found = fl_jax.Diagnostics(algorithm, rounds=ROUNDS)(state, cohort, KEY, waves)
    noisy_mean = optax.tree.sub(params, algorithm.round(state, cohort, KEY)[0].params)
    assert found.keys() == params.keys()
    assert 0 < max(layer["clipped_share"] for layer in found.values()) < 1
    for name, layer in found.items():
        expected = by_hand(params, cohort, redrawn, rule, name, 0.5, noisy_mean)
        assert layer == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("within", "between"), [(1.0, 2.0), (2.0, 0.0), (0.0, 1.0)])
def test_psi_finds_known_variances(within, between):
    """The gradient is the batch, so ‖G‖ is the sum of two steps' batches."""
    rng, clients = np.random.default_rng(0), 6000
    means = rng.normal(50, between, (clients, 1))
    first, second = (
        fl_jax.Cohort(rng.normal(means, within, (clients, 2)), np.ones((clients, 2), bool))
        for _ in range(2)
    )
    algorithm = build(lambda params, batch, key: params["w"] * batch, clients_per_chunk=500)
    state = algorithm.init({"w": 1.0})
    found = fl_jax.Diagnostics(algorithm, rounds=1)(state, first, KEY, second)["w"]
    assert found["psi_intra"] == pytest.approx(2 * within**2, rel=0.06, abs=1e-6)
    assert found["psi_inter"] == pytest.approx(4 * between**2, rel=0.08, abs=0.25)


@pytest.mark.parametrize("name", ["lamb", "adamw", "lars"])
def test_the_trust_ratio_is_the_weights_over_the_direction(name):
    settings = Server(optimizer=name, learning_rate=0.01, weight_decay=0.1, epsilon=1e-6)
    server = build_optimizer("server", settings, optax.constant_schedule(0.01))
    algorithm, cohort = build(server_optimizer=server), make_cohort()
    before = make_params()
    state, _ = algorithm.round(algorithm.init(before), cohort, KEY)
    params = jax.device_get(state.params)
    diagnose = fl_jax.Diagnostics(algorithm, rounds=1, direction=build_direction(settings))
    for layer, found in diagnose(state, cohort, KEY).items():
        old, new = (problem.mean_update(x, cohort)[layer] for x in (before, params))
        mean = (0.9 * old + new) / 1.9
        adam = mean / (np.sqrt((0.999 * old**2 + new**2) / 1.999) + 1e-6)
        direction = (new if name == "lars" else adam) + 0.1 * params[layer]
        assert found["trust_ratio"] == pytest.approx(norm(params[layer]) / norm(direction), 2e-3)


def test_a_client_that_spans_waves_is_measured_whole():
    algorithm, cohort = build(clipping=fl_jax.GlobalClip(BOUND)), make_cohort()
    state, diagnose = algorithm.init(make_params()), fl_jax.Diagnostics(algorithm, rounds=1)
    head, tail = (jax.tree.map(lambda x, s=s: x[:, s], cohort) for s in (slice(1), slice(1, 3)))
    whole = diagnose(state, cohort, KEY)
    split = diagnose(state, [dataclasses.replace(head, continues=True), tail], KEY)
    for name, layer in whole.items():
        assert split[name] == pytest.approx(layer, rel=1e-4, nan_ok=True)


def test_padding_and_broken_clients_are_left_out_and_undefined_figures_are_nan():
    algorithm, cohort = build(), make_cohort()
    state, diagnose = algorithm.init(make_params()), fl_jax.Diagnostics(algorithm, rounds=1)
    cohort.batches[0][5] = np.nan
    cohort.step_mask[6] = False
    found, alone = (diagnose(state, x, KEY)["out"] for x in (cohort, select(cohort, slice(5))))
    assert found == pytest.approx(alone, rel=1e-5, nan_ok=True)
    undefined = {figure for figure, value in found.items() if np.isnan(value)}
    assert undefined == {
        *("bound", "noise_norm", "signal_to_noise", "psi_intra", "psi_inter"),
        *("dp_noise_term", "clipping_bias_term", "variance_term"),
    }
    assert diagnose(state, [], KEY) == {}


def test_central_training_reports_its_batches_gradients():
    params, cohort = make_params(), make_cohort(steps=1)
    algorithm = central_training(problem.loss, optimizer=optax.sgd(0.1), batches_per_step=7)
    found = fl_jax.Diagnostics(algorithm, rounds=1)(algorithm.init(params), cohort, KEY)
    gradients = [local_gradients(params, cohort, k)[0]["hidden"] for k in range(7)]
    assert found["hidden"]["gradient_norm"] == pytest.approx(np.mean([*map(norm, gradients)]), 1e-4)
    assert found["hidden"]["signal_norm"] == pytest.approx(norm(sum(gradients)) / 7, 1e-4)
