import dataclasses

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import fl_jax
from tests.federated.problem import KEY, build, make_params, mesh_of
from tests.federated.test_client_data import SIZES, ragged


def errors(params, batch, library=jax.numpy):
    x, y = batch
    error = library.tanh(x @ params["hidden"] + params["bias"][None]) @ params["out"] - y
    return {"squared": error**2, "is_over": error > 0}


def assert_is_the_plain_loop(found, clients, params_of):
    each = [errors(jax.device_get(params_of(k)), own, np) for k, own in enumerate(clients)]
    for name in ("squared", "is_over"):
        means = [own[name].mean() if len(own[name]) else np.nan for own in each]
        assert_allclose(found.by_client[name], means, rtol=1e-4, atol=1e-6)
        everybody = np.concatenate([own[name] for own in each])
        assert found.mean[name] == pytest.approx(everybody.mean(), rel=1e-5)


def test_metrics_may_be_an_object_without_a_hash():
    @dataclasses.dataclass
    class Metrics:
        def __call__(self, params, batch):
            return errors(params, batch)

    algorithm, clients = build(), ragged(SIZES)
    found = algorithm.evaluate(algorithm.init(make_params()), clients, Metrics(), batch_size=4)
    assert_is_the_plain_loop(found, clients, lambda _: make_params())


@pytest.mark.parametrize(("devices", "chunk", "batch_size"), [(1, 1, 1), (2, 3, 7), (3, 1, 5000)])
def test_each_example_is_scored_once(devices, chunk, batch_size):
    clients = ragged(SIZES * 2 + [0] * 800 + SIZES)
    algorithm = build(mesh=mesh_of(devices), clients_per_chunk=chunk, freeze=["bias"])
    found = algorithm.evaluate(
        algorithm.init(make_params()), clients, errors, batch_size=batch_size
    )
    assert_is_the_plain_loop(found, clients, lambda _: make_params())


@pytest.mark.parametrize("chunk", [1, 2])
def test_each_client_has_its_own_local_layers(chunk, compilations):
    clients, sampler = ragged(), fl_jax.CohortSampler(len(SIZES), 6, sampling="fixed", seed=0)
    algorithm = build(local=["out"], population=len(SIZES), clients_per_chunk=chunk)
    cohort = fl_jax.ClientData(clients, sampler, batch_size=4, epochs=1).cohort(0)
    state, _ = algorithm.round(algorithm.init(make_params()), cohort, KEY)
    assert 0 < len(state.clients) < len(SIZES)

    found = algorithm.evaluate(state, clients, errors, batch_size=4)
    assert_is_the_plain_loop(found, clients, lambda k: algorithm.params_of(state, k))
    compilations.clear()
    algorithm.evaluate(state, clients, errors, batch_size=4)
    assert not compilations
    strangers = algorithm.evaluate(state._replace(clients=None), clients, errors, batch_size=4)
    assert_is_the_plain_loop(strangers, clients, lambda _: state.params)


@pytest.mark.parametrize(
    ("metrics_fn", "sizes", "message"),
    [
        (lambda p, batch: {"mean": batch[1].mean()}, [3], "one value for each"),
        (lambda p, batch: batch[1], [3], "a dict"),
        (errors, [0, 0], "no examples"),
        (errors, [], "no examples"),
    ],
)
def test_what_cannot_be_scored_is_refused(metrics_fn, sizes, message):
    algorithm = build(client_optimizer=optax.sgd(0.1))
    with pytest.raises(ValueError, match=message):
        algorithm.evaluate(algorithm.init(make_params()), ragged(sizes), metrics_fn, batch_size=2)
