import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import fl_jax
from fl_jax.privacy.plan import private_sum_with
from fl_jax.privacy.private_sum import Received
from tests.privacy import dense

NORMS = stats.lognorm(s=1, scale=3)


def averaging(**options):
    """Each client's update is its batch."""
    return fl_jax.federated_averaging(
        lambda weights, batch, key: sum(jnp.sum(w * batch) for w in weights),
        client_optimizer=optax.sgd(1.0),
        server_optimizer=optax.sgd(1.0),
        **options,
    )


@pytest.mark.parametrize(
    ("clipping", "noise"),
    [
        (fl_jax.AdaptiveClip(0.1), fl_jax.GaussianNoise(1.0)),
        (fl_jax.AdaptiveClip(fl_jax.PerLayerClip(100.0), 0.8), fl_jax.BLTNoise(1.0, [0.9], [0.4])),
    ],
)
def test_the_bound_settles_at_the_quantile_of_the_norms(clipping, noise, compilations):
    algorithm, rng = (
        averaging(cohort_size=100, clipping=clipping, noise=noise),
        np.random.default_rng(0),
    )
    state, bounds = algorithm.init([np.float32(0)] * 4), []
    for t in range(300):
        cohort = fl_jax.Cohort(NORMS.rvs((100, 1), rng) / 2, np.ones((100, 1), bool))
        state, _ = algorithm.round(state, cohort, jax.random.key(0))
        bounds.append(float(algorithm.bound(state)))
        if not t:
            compilations.clear()
    assert np.mean(bounds[200:]) == pytest.approx(NORMS.ppf(clipping.quantile), rel=0.05)
    assert compilations == []


def test_a_round_is_that_of_the_published_rule():
    algorithm = averaging(cohort_size=8, clipping=fl_jax.AdaptiveClip(1.0, quantile=0.3, rate=0.5))
    updates, bound, weight = np.array([0.2, -0.7, 0.9, 1.1, 4.0, np.nan]), 1.0, 0.0
    state = algorithm.init([np.float32(0)])
    for _ in range(4):
        cohort = fl_jax.Cohort(updates[:, None], np.ones((6, 1), bool))
        state, _ = algorithm.round(state, cohort, jax.random.key(0))
        weight -= np.clip(updates[:5], -bound, bound).sum() / 8
        within = 0.5 + np.sum((np.abs(updates[:5]) <= bound) - 0.5) / 8
        bound *= np.exp(-0.5 * (within - 0.3))
        assert (state.params[0], algorithm.bound(state)) == pytest.approx((weight, bound), rel=1e-5)


@pytest.mark.parametrize(
    ("noise", "matrix"),
    [
        (fl_jax.GaussianNoise(3.0), np.eye(5)),
        (fl_jax.BLTNoise(3.0, [0.8], [0.5]), dense.blt_matrix([0.8], [0.5], 5)),
    ],
)
def test_the_updates_and_the_count_together_have_the_noise_that_is_accounted(
    noise, matrix, monkeypatch
):
    private_sum = private_sum_with(40, fl_jax.AdaptiveClip(0.1), noise)

    def empty_round(state, key):
        mean, after = private_sum.release(Received(jnp.zeros(())), jnp.zeros(()), state, key)
        seen = (40 * mean / state.bound, -40 / 0.2 * jnp.log(after.bound / state.bound))
        return after, jnp.array(seen)

    def empty_rounds(keys):
        return jax.lax.scan(empty_round, private_sum.init(jnp.zeros(())), keys)[1]

    monkeypatch.setattr("fl_jax.privacy.gaussian.VECTOR_FRIENDLY", 1)
    seen = jax.jit(jax.vmap(empty_rounds))(jax.random.split(jax.random.key(0), (3000, 5)))
    white = np.einsum("st,ntk->nsk", matrix, seen).reshape(3000, -1)
    assert np.abs(np.corrcoef(white.T) - np.eye(10)).max() < 0.08
    on_update, on_count = white.reshape(-1, 2).std(axis=0)
    assert on_count == pytest.approx(40 / 20, rel=0.03)
    # One client moves the first by 1 at most, and the second by ½.
    assert np.hypot(1 / on_update, 0.5 / on_count) == pytest.approx(1 / 3.0, rel=0.02)


def test_a_count_with_too_little_noise_is_refused():
    with pytest.raises(ValueError, match=r"needs a count_noise above 1, and has 1 "):
        fl_jax.PrivacyPlan(100, 20, fl_jax.AdaptiveClip(0.1), fl_jax.GaussianNoise(2.0))


def test_drop_outs_leave_the_quantile_where_it_was():
    plan = fl_jax.PrivacyPlan(1000, 100, fl_jax.AdaptiveClip(0.1, quantile=0.9), drop_out=0.3)
    algorithm, norms = averaging(plan=plan), np.linspace(0, 1, 70)[:, None]
    state, cohort = algorithm.init([np.float32(0)]), fl_jax.Cohort(norms, np.ones((70, 1), bool))
    for _ in range(200):
        state, _ = algorithm.round(state, cohort, jax.random.key(0))
    assert algorithm.bound(state) == pytest.approx(0.9, abs=0.02)


def test_only_the_same_noise_takes_over_a_phases_buffers():
    def with_blt(decay):
        noise = fl_jax.BLTNoise(1.0, [decay], [0.5])
        return averaging(cohort_size=1, clipping=fl_jax.GlobalClip(1.0), noise=noise)

    def noise_after(algorithm, state):
        return state.params[0] - algorithm.round(state, nobody, key)[0].params[0]

    nobody, key = fl_jax.Cohort(np.zeros((1, 1)), np.zeros((1, 1), bool)), jax.random.key(3)
    first, other = with_blt(0.9), with_blt(0.5)
    state, _ = first.round(first.init([np.zeros(9999, "float32")]), nobody, key)
    # Row 2 of the inverse matrix is (−0.5, 1), and the weights hold minus the first round's noise.
    for algorithm, share in ((first, 0.5), (other, 0)):
        second = noise_after(algorithm, algorithm.next_phase(state))
        assert np.mean(second * state.params[0]) == pytest.approx(share, abs=0.04)
