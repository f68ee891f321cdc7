import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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


def pivoted(x):
    """Pure, but its kernel is one that `jax.export` refuses."""
    return jax.scipy.linalg.qr(jnp.diag(x), pivoting=True)[1].diagonal()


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
    assert state.aggregator == pytest.approx(2.0, rel=0.03)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"encode": lambda _, x, state, key: jax.pure_callback(np.sign, x, x)}, "calls back"),
        ({"encode": lambda _, x, state, key: jax.lax.pmean(x, "clients")}, "mix clients"),
        ({"encode": lambda _, x, state, key: jax.debug.callback(print, x) or x}, "calls back"),
        ({"encode": lambda _, x, *rest: jax.pure_callback(np.sign, x, pivoted(x))}, "calls back"),
        ({"encode": lambda _, x, state, key: x[:1]}, "shapes of the update"),
        ({"decode": lambda _, x, state, key: (x, x)}, r"must return \(mean, state\)"),
    ],
)
def test_one_that_could_void_epsilon_is_refused_before_a_round(methods, message):
    with pytest.raises(ValueError, match=message):
        counting(**methods).init(np.zeros(3, "float32"))


@pytest.mark.parametrize("seam", ["clipping", "aggregator"])
def test_a_users_own_rule_for_vmap_never_sees_two_clients(seam):
    @jax.custom_batching.custom_vmap
    def mix(update):
        return update

    mix.def_vmap(lambda size, batched, updates: (jnp.full_like(updates, updates.max()), True))
    rule = type("Mixing", (), {"sensitivity": 1.0, "__call__": lambda _, update: mix(update)})()
    encoder = type("Mixing", (Counting,), {"encode": lambda _, update, *rest: mix(update)})()
    options = {"clipping": fl_jax.GlobalClip(1.0), "aggregator": encoder}
    algorithm = fl_jax.federated_averaging(
        lambda weights, batch, key: weights[0] * batch,
        client_optimizer=optax.sgd(1.0),
        server_optimizer=optax.sgd(1.0),
        cohort_size=1,
        clients_per_chunk=4,
        **(options if seam == "aggregator" else {"clipping": rule}),
    )
    cohort = fl_jax.Cohort(np.eye(16, 1, dtype="float32"), np.ones((16, 1), bool))
    state, _ = algorithm.round(algorithm.init(np.zeros(1, "float32")), cohort, jax.random.key(0))
    assert state.params[0] == pytest.approx(-1)


def test_an_encoding_that_had_to_be_shrunk_counts_as_clipped():
    algorithm, small = counting(), jax.tree.map(lambda x: x * 0.1, ones(5).batches)
    cohort = fl_jax.Cohort(small, ones(5).step_mask)
    _, metrics = algorithm.round(algorithm.init(np.zeros(1, "float32")), cohort, jax.random.key(0))
    assert metrics.clipped == 5


def test_any_pure_function_is_taken_and_a_typo_is_reported_as_one():
    assert counting(encode=lambda _, x, *rest: pivoted(x)).init(np.ones(3, "float32")).round == 0
    with pytest.raises(NameError, match="updat"):
        counting(encode=lambda *_: updat).init(np.zeros(3, "float32"))


def test_it_needs_no_state():
    algorithm = counting(
        init=lambda *_: (), encode=lambda _, x, *rest: x, decode=lambda _, x, *rest: (2 * x, ())
    )
    state, _ = algorithm.round(algorithm.init(np.zeros(1, "float32")), ones(3), jax.random.key(0))
    assert abs(state.params[0]) == pytest.approx(6)
