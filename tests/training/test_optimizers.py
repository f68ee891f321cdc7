import math

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from fl_jax.config.parts.optimizers import OPTIMIZERS, build_optimizer, build_schedule
from fl_jax.config.settings import Server
from fl_jax.errors import UsageError
from fl_jax.trees.stacks import Stack, unstack
from tests.federated.problem import flat


def after_steps(optimizer, params, gradients):
    params = jax.device_put(params)
    state = optimizer.init(params)
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_equals_optaxs_on_the_layers_of_a_stack(name):
    rng = np.random.default_rng(0)
    params, *gradients = (
        {
            "blocks": Stack((rng.normal(size=(3, 4)) * [[1], [9], [0.1]],), (3,)),
            "head": rng.normal(size=2),
        }
        for _ in range(4)
    )
    settings = {} if name in ("sgd", "lars") else {"epsilon": 0.01}
    optimizer = build_optimizer("server", Server(optimizer=name, **settings), 0.1)
    reference = getattr(optax, name)(0.1, **({"eps": 0.01} if settings else {}))
    expected = after_steps(reference, unstack(params), map(unstack, gradients))
    assert_allclose(flat(unstack(after_steps(optimizer, params, gradients))), flat(expected), 1e-5)


def test_lars_keeps_its_coefficient_for_a_tensor_of_zeros():
    optimizer = build_optimizer("server", Server(optimizer="lars"), 0.5)
    assert_allclose(after_steps(optimizer, np.zeros(3), [np.ones(3)]), -0.5 * 0.001, rtol=1e-6)


def test_under_lamb_a_tensor_of_zeros_barely_moves_as_the_docs_say():
    optimizer = jax.tree.map(jax.jit, build_optimizer("server", Server(), 0.002))
    assert_allclose(after_steps(optimizer, np.zeros(3), [-np.ones(3)] * 200), 0.003, rtol=0.01)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_rounds": 4}, {0: 0.25, 3: 1, 99: 1}),
        ({"decay": "exponential", "decay_period": 20, "decay_factor": 0.6}, {10: 1, 20: 0.6**0.5}),
        ({"decay": "step", "decay_period": 20, "decay_factor": 0.5}, {29: 1, 30: 0.5, 50: 0.25}),
        ({"decay": "cosine"}, {10: 1, 35: (1 + math.cos(math.pi / 4)) / 2, 110: 0, 200: 0}),
        ({"decay": "cosine", "decay_period": 10, "decay_factor": 0.2}, {15: 0.6, 99: 0.2}),
    ],
)
def test_schedules(settings, expected):
    schedule = build_schedule(Server(learning_rate=2, decay_start=10, **settings), rounds=110)
    assert {taken: schedule(taken) / 2 for taken in expected} == pytest.approx(expected, abs=1e-6)


def test_a_setting_that_the_optimizer_would_ignore_is_refused():
    with pytest.raises(UsageError, match=r"server\.momentum"):
        build_optimizer("server", Server(optimizer="adam", momentum=0.9), 0.1)
    with pytest.raises(UsageError, match="lamb, lars"):
        build_optimizer("server", Server(optimizer="lion"), 0.1)
