"""What the guarantee rests on: one client's reach, and the noise."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import fl_jax
from tests.federated.problem import (
    KEY,
    build,
    flat,
    make_cohort,
    make_params,
    mesh_of,
    movement,
    noisy_loss,
    rules,
    select,
)

BOUND = 0.05


@dataclasses.dataclass(repr=False)
class Liar:
    distort: object
    sensitivity: float = BOUND

    def __repr__(self):
        return "Liar"

    def __call__(self, update):
        return jax.tree.map(self.distort, update)


LIARS = [Liar(lambda x: x), Liar(lambda x: 1e3 * x + 1), Liar(lambda x: 1e30 * x), Liar(jnp.log)]


@pytest.mark.parametrize("rule", [*rules(BOUND), *LIARS], ids=str)
def test_removing_one_client_moves_the_sum_by_at_most_the_bound(rule):
    algorithm = build(
        noisy_loss,
        client_optimizer=optax.sgd(0.1),
        clipping=rule,
        cohort_size=1,
        clients_per_chunk=4,
    )
    ids = 3 * np.arange(128)
    without = np.arange(1, 128)
    rest = movement(algorithm, select(make_cohort(128, client_ids=ids), without))
    for wildness in (0, 1, 1e4, 1e18, 1e30, np.inf, np.nan):
        cohort = make_cohort(128, client_ids=ids)
        cohort.batches[1][0] *= wildness
        assert np.linalg.norm(movement(algorithm, cohort) - rest) <= BOUND * (1 + 1e-4)


def test_an_honest_rule_of_the_users_is_applied_as_it_is():
    signs = Liar(lambda x: jnp.sign(x) * BOUND / 10)
    found = movement(build(clipping=signs, cohort_size=1), make_cohort(clients=1))
    assert_allclose(np.abs(found), BOUND / 10, rtol=1e-4)


def test_a_rule_that_changes_shapes_or_states_no_bound_is_refused():
    with pytest.raises(ValueError, match="shapes"):
        movement(build(clipping=Liar(jnp.sum)), make_cohort())
    with pytest.raises(TypeError, match="sensitivity"):
        build(clipping=lambda update: update)
    with pytest.raises(ValueError, match="sensitivity"):
        build(clipping=Liar(abs, sensitivity=np.nan))


@pytest.mark.parametrize("rule", [None, fl_jax.PerLayerClip(BOUND), Liar(jnp.nan_to_num)], ids=str)
def test_a_non_finite_client_adds_zero_and_is_counted(rule):
    algorithm = build(clipping=rule, clients_per_chunk=2)
    state, cohort = algorithm.init(make_params()), make_cohort()
    cohort.batches[1][5], cohort.batches[1][6] = np.nan, np.inf
    after, metrics = jax.block_until_ready(algorithm.round(state, cohort, KEY))
    cohort.step_mask[5:] = False
    expected, clean = algorithm.round(state, cohort, KEY)
    assert_allclose(flat(after.params), flat(expected.params), atol=1e-7)
    assert (metrics.non_finite, metrics.clients, clean.non_finite) == (2, 7, 0)
    assert metrics.loss == pytest.approx(clean.loss)


def noise_only(devices):
    return build(
        lambda params, batch, key: 0 * params["a"].sum(),
        clipping=fl_jax.PerLayerClip(0.5),
        noise=fl_jax.GaussianNoise(3.0),
        cohort_size=8,
        mesh=mesh_of(devices),
    )


ZEROS = {"a": np.zeros(20_000, "float32"), "b": np.zeros(20_000, "float32")}


@pytest.mark.parametrize("devices", [1, 4])
def test_noise_is_zc_on_the_sum_and_independent_across_leaves_and_rounds(devices):
    algorithm, draws = noise_only(devices), []
    state = algorithm.init(ZEROS)
    for _ in range(2):  # The same key twice.
        before, (state, _) = state, algorithm.round(state, make_cohort(), KEY)
        draws += [8 * (np.asarray(state.params[name]) - before.params[name]) for name in ZEROS]
    for draw in draws:
        assert scipy.stats.kstest(draw, scipy.stats.norm(scale=3 * 0.5).cdf).pvalue > 0.001
    for one, other in itertools.combinations(draws, 2):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.03


@pytest.mark.parametrize(
    "cohort",
    [
        select(make_cohort(), slice(0)),
        jax.tree.map(lambda x: x[:, :0], make_cohort()),
        dataclasses.replace(make_cohort(), step_mask=np.zeros((7, 3), bool)),
        [],
    ],
    ids=["no clients", "no steps", "all padding", "no waves"],
)
def test_an_empty_cohort_gets_noise_and_counts_as_a_round(cohort):
    algorithm = noise_only(4)
    run = algorithm.stream_round if isinstance(cohort, list) else algorithm.round
    state, metrics = run(algorithm.init(ZEROS), cohort, KEY)
    assert flat(state.params).std() == pytest.approx(3 * 0.5 / 8, rel=0.02)
    assert (state.round, metrics.clients, metrics.loss) == (1, 0, 0)
