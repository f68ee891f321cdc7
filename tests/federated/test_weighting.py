"""How much each client counts in the mean."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.config.files import load_config
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.runs.folder import RunFolder
from fl_jax.training.experiment import Experiment
from tests.federated.problem import (
    KEY,
    build,
    flat,
    make_cohort,
    make_params,
    mean_update,
    movement,
)
from tests.small_runs import small

RULE = fl_jax.GlobalClip(0.11)


def test_weights_are_applied_after_clipping():
    cohort = make_cohort(weights=np.array([0.5, 1, -2, np.nan, 1, 0.1, 1]))
    expected = mean_update(make_params(), cohort, RULE, weights=[0.5, 1, 0, 0, 1, 0.1, 1])
    assert_allclose(movement(build(clipping=RULE), cohort), flat(expected), atol=1e-6)


def test_a_weight_above_one_is_refused_or_inside_a_users_jit_passes_no_bound():
    algorithm, cohort = build(clipping=RULE), make_cohort(weights=np.array([7, np.inf, *[1] * 5]))
    with pytest.raises(ValueError, match='weighting="examples"'):
        movement(algorithm, cohort)
    state, _ = jax.jit(algorithm.round)(algorithm.init(make_params()), cohort, KEY)
    expected = mean_update(make_params(), cohort, RULE)
    assert_allclose(flat(make_params()) - flat(state.params), flat(expected), atol=1e-6)


@pytest.mark.parametrize("streamed", [False, True])
def test_by_examples_a_round_of_full_batches_is_a_step_on_the_pooled_data(streamed):
    rng = np.random.default_rng(0)
    clients = [rng.normal(size=(n, 2)).astype("float32") + n for n in (1, 3, 8, 2, 5)]
    sampler = fl_jax.CohortSampler(5, 3, sampling="fixed", seed=0)
    data = fl_jax.ClientData(clients, sampler, batch_size=8, epochs=1, with_mask=True)

    def loss(centre, batch, key):
        points, mask = batch
        return (((points - centre[None]) ** 2).sum(axis=1) * mask).sum() / mask.sum() / 2

    sgd = optax.sgd(1.0)
    algorithm = fl_jax.federated_averaging(
        loss, client_optimizer=sgd, server_optimizer=sgd, weighting="examples"
    )
    cohort = data.waves(0, width=2) if streamed else data.cohort(0)
    pooled = np.concatenate([clients[k] for k in sampler.draw(0)])
    assert_allclose(-movement(algorithm, cohort, np.zeros(2, "f")), pooled.mean(axis=0), rtol=1e-5)


def test_sizes_may_be_given_as_weights_and_an_empty_round_moves_nothing():
    sizes, algorithm = np.array([50, 3, 1, 9, 200, 4, 7]), build(weighting="examples")
    cohort = make_cohort(weights=sizes)
    expected = mean_update(make_params(), cohort, weights=sizes, cohort_size=sizes.sum())
    assert_allclose(movement(algorithm, cohort), flat(expected), atol=1e-6)
    assert not movement(algorithm, []).any()


def test_a_cohort_on_a_device_may_be_a_constant_of_a_users_jit():
    algorithm, cohort = build(), jax.device_put(make_cohort(weights=np.full(7, 0.5, "float32")))
    state, _ = jax.jit(lambda state: algorithm.round(state, cohort, KEY))(
        algorithm.init(make_params())
    )
    assert_allclose(
        flat(make_params()) - flat(state.params), movement(algorithm, cohort), atol=1e-6
    )


def test_with_equal_sizes_the_adapted_bound_and_the_diagnostics_are_those_of_equal_weights():
    def outcome(**options):
        algorithm = build(clipping=fl_jax.AdaptiveClip(0.11), **options)
        state, cohort = algorithm.init(make_params()), make_cohort(examples=np.full(7, 30))
        layers = fl_jax.Diagnostics(algorithm, rounds=1)(state, cohort, KEY)
        return algorithm.bound(algorithm.round(state, cohort, KEY)[0]), layers["out"]["signal_norm"]

    by_examples = outcome(weighting="examples", cohort_size=None)
    assert_allclose(by_examples, outcome(cohort_size=7), rtol=1e-5)


def test_it_is_refused_with_noise():
    with pytest.raises(ValueError, match="weight_cap"):
        build(weighting="examples", clipping=RULE, noise=fl_jax.GaussianNoise(1.0))
    with pytest.raises(fl_jax.UsageError, match="void ε"):
        load_config("lamb_perlayer", ["client.weighting=examples"])


def test_a_run_weighs_each_speaker_by_their_utterances(corpus, tmp_path):
    settings = small(corpus, tmp_path, "client.weighting=examples", "privacy.noise_multiplier=0")
    setup = Experiment.of(load_config("lamb_perlayer", settings), RunFolder(tmp_path))
    counts = np.bincount(fl_jax.load_corpus(corpus, "train").speaker_index)
    (wave,) = setup.feed.waves(0, WaveCounts())
    clients = jax.tree.map(lambda x: x[wave.segments.stop > 0], wave.segments.clients)
    assert clients.weight.tolist() == counts[clients.id].tolist()
    assert setup.algorithm.algorithm.weighting == "examples"
