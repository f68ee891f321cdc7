import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_batching import sequential_vmap

import fl_jax
from tests.privacy.test_plan import build, ones


class Counting:
    """Clients send far too much, and the server adds its count."""

    def init(self, weights):
        return jnp.float32(0)

    def encode(self, update, state, key):
        return jnp.full_like(update, 100 * (state - 0.5))

    def decode(self, mean, state, key):
        return mean + state, state + 1


def counting(**methods):
    aggregator = type("Mine", (Counting,), methods)()
    return build(cohort_size=1, clipping=fl_jax.GlobalClip(1.0), aggregator=aggregator)


@pytest.mark.parametrize("streamed", [False, True])
def test_its_state_goes_round_and_its_encoding_is_bounded(streamed):
    algorithm = counting()
    state, path = algorithm.init(np.zeros(1, "float32")), []
    take, cohort = (algorithm.stream_round, [ones(5)]) if streamed else (algorithm.round, ones(5))
    for _ in range(3):
        state, _ = take(state, cohort, jax.random.key(7))
        path.append(float(state.params[0]))
    assert path == pytest.approx(np.cumsum([5 - 0, -5 - 1, -5 - 2]))


def test_the_server_side_sees_the_sum_only_after_its_noise():
    noise, aggregator = fl_jax.GaussianNoise(2.0), Counting()
    aggregator.decode = lambda mean, state, key: (mean, mean.std())
    algorithm = build(
        cohort_size=1, clipping=fl_jax.GlobalClip(1.0), noise=noise, aggregator=aggregator
    )
    state, _ = algorithm.round(algorithm.init(np.zeros(9999)), ones(0), jax.random.key(8))
    assert jax.tree.leaves(state.optimizer_state) == [pytest.approx(2.0, rel=0.03)]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"encode": lambda _, x, state, key: jax.pure_callback(np.sign, x, x)}, "calls back"),
        ({"encode": lambda _, x, state, key: jax.lax.pmean(x, "clients")}, "mix clients"),
        ({"encode": lambda _, x, state, key: jax.debug.callback(print, x) or x}, "calls back"),
        ({"encode": lambda _, x, state, key: sequential_vmap(jnp.sign)(x)}, "its own vmap"),
        ({"encode": lambda _, x, state, key: x[:1]}, "shapes of the update"),
        ({"decode": lambda _, x, state, key: (x, x)}, r"must return \(mean, state\)"),
    ],
)
def test_one_that_could_void_epsilon_is_refused_before_a_round(methods, message):
    with pytest.raises(ValueError, match=message):
        counting(**methods).init(np.zeros(3, "float32"))


def test_it_needs_no_state():
    algorithm = counting(
        init=lambda *_: (), encode=lambda _, x, *rest: x, decode=lambda _, x, *rest: (2 * x, ())
    )
    state, _ = algorithm.round(algorithm.init(np.zeros(1, "float32")), ones(3), jax.random.key(0))
    assert abs(state.params[0]) == pytest.approx(6)
