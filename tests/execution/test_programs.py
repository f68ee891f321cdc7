"""Programs are shared where all that is traced is equal, and nowhere else."""

import dataclasses
import gc
import weakref

import jax
import numpy as np
import optax
import pytest

import fl_jax
from fl_jax.config.parts import assembly
from fl_jax.execution import programs
from fl_jax.execution.placement import Placement
from fl_jax.federated.builder import central_training
from fl_jax.runs.resuming import load_experiment
from fl_jax.speech.tokenizer import Characters
from tests.small_runs import small, weights

NOISE = fl_jax.GaussianNoise(1.0)


class OwnClip(fl_jax.GlobalClip):
    pass


def built(*settings, noise=NOISE):
    config = load_experiment("lamb_perlayer", small("corpus", "out", *settings))
    model = assembly.build_model(config, Characters("abc"))
    clipping = assembly.build_clipping(config.clipping)
    plan = fl_jax.PrivacyPlan(40, config.cohort_size, clipping, noise)
    return assembly.build_algorithm(config, model, Placement.on_first(config.devices), plan)


def value(x):
    try:
        return programs._value_of(x)
    except programs._NoValue:
        return object()


def test_a_second_run_lowers_nothing_and_has_its_own_noise_and_count(
    corpus, tmp_path, compilations
):
    def run(name):
        settings = small(corpus, tmp_path / name, "diagnostics.every=2")
        return fl_jax.run("lamb_perlayer", settings)

    first = run("first")
    compilations.clear()
    second = run("second")
    assert compilations == []
    assert second["privacy"] == first["privacy"]
    assert not np.array_equal(weights(tmp_path / "first"), weights(tmp_path / "second"))


@pytest.mark.parametrize(
    ("setting", "clients_share", "servers_share"),
    [
        ("seed=5", True, True),
        ("client.learning_rate=0.01", True, True),
        ("server.learning_rate=0.01", True, True),
        ("cohort_size=7", True, False),
        ("server.beta1=0.5", True, False),
        ("server.optimizer=optax:lion", True, False),
        ("clipping.bound=0.5", False, False),
        ("client.momentum=0.5", False, False),
        ("client.proximal=0.1", False, False),
        ("devices=1", False, False),
        ("model.dropout=0.2", False, False),
        ("freeze=[head.*]", False, False),
    ],
)
def test_what_is_traced_tells_programs_apart(setting, clients_share, servers_share):
    one, other = built(), built(setting)
    assert (value(one.executor) == value(other.executor)) == clients_share
    assert (value(one._server) == value(other._server)) == servers_share


@pytest.mark.parametrize(
    ("settings", "noise"),
    [
        (["client.correction=scaffold", "privacy.noise_multiplier=0"], None),
        (["local=[head.*]"], NOISE),
        (["lora.rank=2", "lora.layers=blocks.*"], NOISE),
        (["clipping.kind=adaptive_per_layer", "clipping.count_noise=5"], NOISE),
        ([], fl_jax.SkellamNoise(1.0)),
    ],
)
def test_the_built_in_methods_are_shared(settings, noise):
    one, other = (built(*settings, noise=noise) for _ in range(2))
    assert value((one.executor, one._server)) == value((other.executor, other._server))


def test_central_training_is_shared():
    loss = assembly.build_model(load_experiment("lamb_perlayer"), Characters("abc")).loss
    one, other = (
        central_training(loss, optimizer=optax.sgd(1.0), batches_per_step=2) for _ in range(2)
    )
    assert value(one.executor) == value(other.executor)


@pytest.mark.parametrize(
    "setting", ["client.optimizer=optax:lion", f"clipping.kind={__name__}:OwnClip"]
)
def test_a_users_own_part_is_never_shared(setting):
    algorithm = built(setting)
    assert value(algorithm.executor) != value(algorithm.executor)
    assert value(algorithm._server) != value(algorithm._server)


def test_nothing_that_holds_a_secret_or_counts_rounds_is_shared():
    algorithm = built()
    for holder in (algorithm, algorithm.plan, algorithm.noise_keys):
        assert value(holder) != value(holder)


def test_a_users_function_is_traced_anew():
    scale = [2]

    def scaled(x):
        return scale[0] * x

    assert programs.jit_by_value(lambda x: scaled(x))(1) == 2
    scale[0] = 3
    assert programs.jit_by_value(lambda x: scaled(x))(1) == 3


def test_few_programs_are_kept_and_none_keeps_its_maker_alive(compilations):
    rule, update = fl_jax.GlobalClip(0.125), [np.float32(3)]
    assert programs.jit_by_value(rule.__call__)(update) == pytest.approx([0.125])
    equal, gone = dataclasses.replace(rule), weakref.ref(rule)
    del rule
    gc.collect()
    compilations.clear()
    jax.block_until_ready(programs.jit_by_value(equal.__call__)(update))
    assert (gone(), compilations) == (None, [])
    assert programs._kept.cache_info().maxsize == programs._MOST_KEPT
