import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fl_jax
from fl_jax.config.files import load_config
from fl_jax.config.parts import assembly
from fl_jax.execution.wave import Participant
from fl_jax.federated.client import Broadcast, LocalTraining, Memory
from fl_jax.privacy.private_sum import Terms
from fl_jax.speech.batch import Batch, Shape
from tests.federated.problem import KEY, build, loss, make_cohort, make_params
from tests.models.clips import TOKENIZER


def begun(algorithm, params):
    """With the same noise for any first weights."""
    return algorithm.init(params)._replace(first_weights=None)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_frozen_tensor_is_a_constant_of_the_loss(streamed):
    params, cohort = make_params(), make_cohort()
    options = {
        "clipping": fl_jax.PerLayerClip(0.1, "dim"),
        "noise": fl_jax.GaussianNoise(1.0),
        "server_optimizer": optax.lamb(0.1, weight_decay=0.1),
        "proximal": 0.1,
    }
    frozen = build(freeze=["hid*"], **options)
    take = frozen.stream_round if streamed else frozen.round
    state, _ = take(begun(frozen, params), [cohort] if streamed else cohort, KEY)

    constant = {"hidden": params.pop("hidden")}
    without = build(lambda p, batch, key: loss(p | constant, batch, key), **options)
    expected, _ = without.round(begun(without, params), cohort, KEY)
    np.testing.assert_array_equal(state.params["hidden"], constant["hidden"])
    for name in params:
        np.testing.assert_allclose(state.params[name], expected.params[name], rtol=1e-5)
    assert optax.tree.size(state.optimizer_state) == optax.tree.size(expected.optimizer_state)


@pytest.mark.parametrize(
    ("freeze", "message"), [(["hiden"], "matches no.*hidden"), ("*", "nothing to train")]
)
def test_a_pattern_must_freeze_something_but_not_everything(freeze, message):
    with pytest.raises(fl_jax.UsageError, match=message):
        build(freeze=freeze).init(make_params())


@pytest.mark.parametrize("streamed", [False, True])
def test_a_frozen_leaf_may_be_of_any_type(streamed):
    tables = {"order": np.arange(4)[::-1], "kept": np.ones(4, bool), "key": jax.random.key(3)}
    options = {"clipping": fl_jax.PerLayerClip(0.1), "noise": fl_jax.GaussianNoise(1.0)}

    def looked_up(params, batch, key):
        order, kept = params["tables"]["order"], params["tables"]["kept"]
        return loss(params, (batch[0][order], batch[1][order] * kept), key)

    frozen, cohort = build(looked_up, freeze="tables.*", **options), make_cohort()
    take = frozen.stream_round if streamed else frozen.round
    start = begun(frozen, make_params() | {"tables": tables})
    state, _ = take(start, [cohort] if streamed else cohort, KEY)
    plain = build(**options)
    expected, _ = plain.round(begun(plain, make_params()), cohort, KEY)
    assert state.params.pop("tables")["order"].tolist() == [3, 2, 1, 0]
    chex.assert_trees_all_close(state.params, expected.params, atol=1e-6)


def test_running_statistics_are_accepted_once_frozen():
    graph, params = nnx.split(nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0)))
    algorithm = build(
        lambda params, batch, key: nnx.merge(graph, params)(batch[0]).sum(),
        freeze=["mean*", "var*"],
    )
    state, _ = algorithm.round(algorithm.init(params), make_cohort(), KEY)
    trained = nnx.merge(graph, state.params)
    assert (trained.var[...].tolist(), trained.bias[...].any()) == ([1, 1, 1], True)


def test_frozen_blocks_of_a_deep_model_take_no_gradient_work():
    def work(blocks, freeze):
        settings = [f"model.blocks={blocks}", "model.width=8", f"freeze={freeze}"]
        config = load_config("lamb_perlayer", settings)
        model = assembly.build_model(config, TOKENIZER)
        local = LocalTraining(model.loss, optax.sgd(1), True, 0, model.frozen)
        batch = Batch.of_rows([], [], Shape(1, 8, 1, 2), model.front_end)

        def step(params):
            sent = Broadcast(model.for_round(params), Terms(), None, KEY, {})
            state = local.start(sent, batch, Memory())
            return local.step(sent, state, Participant(0, 1), lambda f, *own: f(*own, batch, 1))

        return jax.jit(step).lower(model.weight_shapes).compile().as_text().count(" dot(")

    # A loop's forward pass has four products with weights, and two in attention.
    whole = work(5, "front_end.*")
    assert work(7, "front_end.*,blocks.[01].*") == whole + 6
    assert work(5, "front_end.*,blocks.*.kernel") <= whole - 4


@pytest.mark.parametrize("streamed", [False, True])
def test_no_round_copies_the_frozen_weights_and_clients_share_large_ones(streamed):
    def loss(params, batch, key):
        return jnp.sum((jnp.tanh(batch + params["bias"][None]) @ params["matrix"]) ** 2)

    sgd, key = optax.sgd(0.1), jax.random.key(0)
    algorithm = fl_jax.federated_averaging(
        loss, client_optimizer=sgd, server_optimizer=sgd, cohort_size=8, freeze=["matrix"]
    )
    before = algorithm.init({"bias": np.zeros(1100, "f"), "matrix": np.eye(1100, dtype="f")})
    cohort = fl_jax.Cohort(np.ones((8, 1, 2, 1100), "f"), np.ones((8, 1), bool))
    take = algorithm.stream_round if streamed else algorithm.round
    after, _ = take(before, [cohort] if streamed else cohort, key)
    assert after.params["matrix"] is before.params["matrix"]
    slope = 2 * 2 * np.tanh(1) / np.cosh(1) ** 2
    np.testing.assert_allclose(after.params["bias"], -0.01 * slope, rtol=1e-5)
    sent = algorithm.broadcast(before, key)
    assert algorithm.executor.chunk_width(sent, cohort.batches[0, 0], 8) == 8
