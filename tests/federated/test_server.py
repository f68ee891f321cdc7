"""The server's step: weights in half precision, and optimizers that ask for the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fl_jax
from tests.federated.problem import KEY, build, make_cohort, make_params

AT_THREE = fl_jax.Cohort(np.full((4, 2), 3, "float32"), np.ones((4, 2), bool))
PRIVATE = {"clipping": fl_jax.GlobalClip(1.0), "noise": fl_jax.GaussianNoise(1.0)}


def distance(params, target, key):
    return (params["w"] - target) ** 2


def trained(params, rounds, cohorts=(AT_THREE,), loss=distance, **options):
    algorithm = build(loss, cohort_size=4, **options)
    state = algorithm.init(params)
    for number in range(rounds):
        state, _ = algorithm.round(state, cohorts[number % len(cohorts)], KEY)
    return state


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_server_steps_below_the_weights_precision_add_up(dtype):
    def checked(params, target, key):
        assert (params["w"].dtype, params["wide"].dtype) == (dtype, jnp.float32)
        return distance(params, target, key)

    params = {"w": jnp.ones((), dtype), "wide": jnp.ones(())}
    state = trained(params, 250, loss=checked, clipping=fl_jax.GlobalClip(2e-4))
    assert state.params["w"].dtype == dtype
    assert float(state.params["w"]) == pytest.approx(1.05, abs=float(jnp.finfo(dtype).eps))


def test_local_steps_below_the_weights_precision_reach_the_server():
    slow, fast = optax.sgd(1e-5), optax.sgd(1e4)
    state = trained({"w": jnp.bfloat16(1)}, 1, client_optimizer=slow, server_optimizer=fast)
    assert float(state.params["w"]) == pytest.approx(1 + 1e4 * 2 * 1e-5 * 4, abs=0.01)


def test_float32_weights_have_the_optimizers_own_state():
    state = trained({"w": 1.0}, 1, server_optimizer=optax.adam(0.1))
    assert isinstance(state.optimizer_state[0], optax.ScaleByAdamState)


def stepping(step):
    def update(mean, state, params=None, *, value=None, **unused):
        return {"w": step(mean["w"], value)}, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@pytest.mark.parametrize("options", [{}, PRIVATE])
def test_a_server_optimizers_own_error_is_raised_from_its_one_call(options):
    calls = []

    def broken(mean, value):
        calls.append(value)
        raise TypeError("its own mistake")

    with pytest.raises(TypeError, match="its own mistake"):
        trained({"w": 1.0}, 1, server_optimizer=stepping(broken), **options)
    assert len(calls) == 1


def test_one_that_passes_its_keywords_through_a_jit_may_go_with_noise():
    inner = optax.chain(optax.sgd(0.0))
    jitted = optax.GradientTransformationExtraArgs(inner.init, jax.jit(inner.update))
    assert trained({"w": 1.0}, 1, server_optimizer=jitted, **PRIVATE).params["w"] == 1


def test_one_that_takes_the_loss_and_never_reads_it_may_go_with_noise():
    state = trained(
        {"w": 1.0}, 1, server_optimizer=stepping(lambda mean, _: 0 * mean + 1), **PRIVATE
    )
    assert state.params["w"] == 2


def test_a_server_optimizer_gets_the_rounds_loss_and_skips_a_round_without_one():
    nobody = fl_jax.Cohort(AT_THREE.batches, np.zeros((4, 2), bool))
    plateau = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())
    options = {"client_optimizer": optax.sgd(0.25), "server_optimizer": plateau}
    state = trained({"w": 1.0}, 2, (AT_THREE, nobody), **options)
    # The two local steps see (1 − 3)² and (2 − 3)², and end at 2.5.
    assert (state.params["w"], optax.tree.get(state.optimizer_state, "best_value")) == (2.5, 2.5)


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        (optax.polyak_sgd(), PRIVATE, "server optimizer asks for the loss.*void ε"),
        (optax.contrib.momo(), PRIVATE, "server optimizer asks for the loss.*void ε"),
        (stepping(lambda mean, value: mean * value), PRIVATE, "asks for the loss.*void ε"),
        (optax.apply_if_finite(optax.polyak_sgd(), 2), PRIVATE, "asks for the loss.*void ε"),
        (optax.lbfgs(), {}, "server has no data"),
    ],
)
def test_what_the_server_cannot_give_is_explained(server, options, message):
    with pytest.raises(fl_jax.UsageError, match=message):
        trained({"w": 1.0}, 1, server_optimizer=server, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"clipping": fl_jax.AdaptiveClip(1.0)},
        {"clipping": fl_jax.GlobalClip(1.0), "noise": fl_jax.BLTNoise(1.0, [0.9], [0.1])},
    ],
)
def test_a_state_that_has_lost_its_privacy_is_refused(options):
    algorithm = build(**options)
    state = algorithm.init(make_params())
    cut = fl_jax.ServerState(state.params, state.optimizer_state, state.round)
    for take, cohort in ((algorithm.round, make_cohort()), (algorithm.stream_round, [])):
        with pytest.raises(ValueError, match="whole state"):
            take(cut, cohort, KEY)
