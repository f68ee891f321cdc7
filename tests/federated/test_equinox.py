"""Equinox's models. Each remedy is taken from its message, and run as it stands there."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fl_jax

KEY, RATE = jax.random.key(0), 0.1
# [clients, steps, examples, features]
DATA = np.random.default_rng(0).normal(1, 2, (2, 2, 5, 3)).astype("float32")
COHORT = fl_jax.Cohort(DATA, np.ones((2, 2), bool), client_ids=np.arange(2))


def averaging(loss, **options):
    optimizers = {"client_optimizer": optax.sgd(RATE), "server_optimizer": optax.sgd(1.0)}
    return fl_jax.federated_averaging(loss, cohort_size=2, **optimizers, **options)


def after_a_round(loss, params, **options):
    algorithm = averaging(loss, **options)
    return algorithm, algorithm.round(algorithm.init(params), COHORT, KEY)[0]


def remedy(cause, loss, params, **options):
    """The pieces of code in the refusal."""
    with pytest.raises(ValueError, match=cause) as refusal:
        after_a_round(loss, params, **options)
    return re.findall("`(.*?)`", str(refusal.value))


def run(code, **names):
    exec(code, names := {"eqx": eqx, "optax": optax, **names})
    return names


def square(model, batch, key):
    return jnp.mean(jax.vmap(lambda x: model(x, key=key))(batch) ** 2)


def stepped(model, gradient):
    return eqx.apply_updates(model, optax.tree.scale(-RATE, gradient))


def assert_is_the_mean(found, models):
    each = (jax.tree.leaves(eqx.filter(model, eqx.is_array)) for model in models)
    for leaf, *own in zip(jax.tree.leaves(found), *each, strict=True):
        np.testing.assert_allclose(leaf, np.mean(own, axis=0), atol=1e-5)


def by_plain_loop(model, batches):
    for batch in batches:
        model = stepped(model, eqx.filter_jit(eqx.filter_grad(square))(model, batch, KEY))
    return model


def with_dropout(rate, **options):
    return eqx.nn.Sequential([eqx.nn.Linear(3, 2, key=KEY), eqx.nn.Dropout(rate, **options)])


def test_a_model_of_arrays_alone_trains_whole():
    model = eqx.nn.Sequential([eqx.nn.LayerNorm(3), eqx.nn.Linear(3, 2, key=KEY)])
    _, state = after_a_round(square, model)
    assert_is_the_mean(state.params, [by_plain_loop(model, own) for own in DATA])


@pytest.mark.parametrize(
    ("model", "leaf"),
    [
        (eqx.nn.MLP(3, 2, 4, 1, key=KEY), r"params\.activation"),
        (with_dropout(0.5, inference=True), r"params\.layers\[1\]\.p"),
    ],
    ids=["mlp", "dropout"],
)
def test_a_model_with_other_leaves_trains_as_the_message_says(model, leaf):
    split, join = remedy(f"{leaf} is no array", square, model)
    parts = run(split, model=model)

    def loss(params, batch, key):
        return square(run(join, params=params, rest=parts["rest"])["model"], batch, key)

    _, state = after_a_round(loss, parts["params"])
    assert_is_the_mean(state.params, [by_plain_loop(model, own) for own in DATA])


def test_dropouts_rate_is_never_trained():
    remedy(r"\.p is no array", square, with_dropout(0.5), freeze="*.inference")
    remedy(r"\.inference is no array", square, with_dropout(0.5), freeze=["*.p", "*.inference"])
    rate = np.float64(0.5)
    (build,) = remedy(r"\.p would be trained", square, eqx.filter(with_dropout(rate), eqx.is_array))
    model = eqx.nn.Sequential([with_dropout(0), run(f"layer = {build}", rate=rate)["layer"]])
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    _, state = after_a_round(lambda own, *given: square(eqx.combine(own, rest), *given), params)
    assert eqx.combine(state.params, rest).layers[1].p == 0.5


def test_a_function_among_plain_params_is_named():
    remedy(r"params\['f'\] is no array", square, {"w": 1.0, "f": square}, freeze="f")


class Normed(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self, mode="batch"):
        self.linear = eqx.nn.Linear(3, 2, key=KEY)
        self.norm = eqx.nn.BatchNorm(2, "batch", momentum=0.5, mode=mode)

    def loss(self, state, batch):
        each = jax.vmap(self.norm, (0, None), (0, None), axis_name="batch")
        outputs, state = each(jax.vmap(self.linear)(batch), state)
        return jnp.mean((outputs - batch[:, :2]) ** 2), state


def test_a_layers_first_state_is_no_weight():
    (build,) = remedy("init.* be trained", square, eqx.filter(Normed(), eqx.is_inexact_array))
    model = run(build.replace("...", ""), Model=Normed)["model"]
    averaging(square).init(eqx.filter(model, eqx.is_inexact_array))


def test_batch_norms_state_stays_on_each_client_as_the_messages_say():
    model, first = eqx.nn.make_with_state(Normed)()
    weights, rest = eqx.partition(model, eqx.is_inexact_array)

    def usual(params, batch, key):
        return eqx.combine(params, rest).loss(first, batch)

    pair, _ = remedy("among the params", usual, weights, has_aux=True)
    params = eval(pair, {"params": weights, "state": first})
    *_, as_floats, read = remedy(r"layer 1\..* is in an Equinox State", usual, params)
    options = {"has_aux": True, "local": "1.*"}
    remedy("in an Equinox State", usual, params, **options)  # A flag or a count is not yet a float.

    def loss(params, batch, key):
        state = eval(read, {"optax": optax, "floats": params[1], "state": first})
        value, state = eqx.combine(params[0], rest).loss(state, batch)
        return value, (None, state)

    params = (weights, eval(as_floats, {"optax": optax, "state": first}))
    remedy("would never change", lambda *given: loss(*given)[0], params, local=options["local"])
    algorithm, after = after_a_round(loss, params, **options)

    models, step = [], eqx.filter_jit(eqx.filter_grad(Normed.loss, has_aux=True))
    for client, batches in enumerate(DATA):
        own, state = model, first
        for batch in batches:
            gradient, state = step(own, state, batch)
            own = stepped(own, gradient)
        assert_is_the_mean(algorithm.params_of(after, client)[1], [state])
        models.append(own)
    assert_is_the_mean(after.params[0], models)
    assert_is_the_mean(after.params[1], [first])


def test_batch_norms_state_may_be_frozen():
    model, first = eqx.nn.make_with_state(Normed)()
    weights, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, batch, key):
        return eqx.combine(params[0], rest).loss(params[1], batch)[0]

    remedy("in an Equinox State", loss, (weights, first))
    _, after = after_a_round(loss, (weights, first), freeze="1.*")
    assert_is_the_mean(after.params[1], [first])
    assert not np.allclose(after.params[0].norm.weight, 1)


def test_the_mode_of_batch_norm_that_cannot_work_names_the_one_that_does():
    model, first = eqx.nn.make_with_state(Normed)("ema")
    weights, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, batch, key):
        return eqx.combine(params[0], rest).loss(params[1], batch)[0]

    assert 'mode="batch"' in remedy("to a constant", loss, (weights, first), freeze="1.*")
