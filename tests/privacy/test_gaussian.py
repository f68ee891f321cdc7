"""The noise has no wall in its tail, and no grid that shows what it was added to."""

import jax
import numpy as np
import pytest
from scipy import stats

import fl_jax
from fl_jax.privacy import gaussian

SIZE = 2**19


def key(number):
    return jax.random.key(number, impl=gaussian.GENERATOR)


@jax.jit
def noisy(value, key):
    return fl_jax.GaussianNoise(8.0).add_to(np.ones(SIZE, "float32") * value, 1.0, key)


def test_it_is_gaussian_and_its_key_has_128_bits():
    assert stats.kstest(noisy(3.0, key(0)), stats.norm(3, 8).cdf).pvalue > 1e-3
    assert jax.random.key_data(key(0)).nbytes == 16


@pytest.mark.parametrize(("uniform", "sign"), [(0.0, -1), (1 - 2**-23, 1)])
def test_it_reaches_past_ten_sigma(monkeypatch, uniform, sign):
    """No test could wait for such a value, so every draw is made the furthest that it can be."""
    monkeypatch.setattr(
        jax.random, "uniform", lambda _, shape, dtype: np.full(shape, uniform, dtype)
    )
    normal, _ = gaussian.draw(key(0), (1,))
    assert sign * normal[0] == pytest.approx(2 * stats.norm.isf(2**-24), rel=0.01)


def test_the_dither_is_uniform_and_independent_of_the_noise():
    normal, dither = gaussian.draw(key(0), (SIZE,))
    assert stats.kstest(dither, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(normal, dither)[0, 1]) < 5 / SIZE**0.5


@pytest.mark.parametrize("update", [2**-11, 4.137e-4, 0.3])
def test_the_last_bits_do_not_show_an_update(update):
    """Near zero a float has the most bits to give away. The attacker subtracts either guess."""

    def trailing_zeros(values, guess):
        values = np.asarray(values, float)
        near_zero = values[np.abs(values) < 0.25]
        steps = np.round((near_zero - np.float32(guess)) * 2.0**45).astype(np.int64)
        return np.log2(np.maximum(steps & -steps, 1))

    without, added = noisy(0.0, key(1)), noisy(update, key(2))
    for guess in (0.0, update):
        both = (trailing_zeros(values, guess) for values in (without, added))
        assert stats.ks_2samp(*both).pvalue > 1e-3


def test_few_values_repeat():
    """A float32 normal from NumPy's float64 sets the mark. JAX's own repeats four times as many."""
    ideal = np.random.default_rng(0).normal(0, 8, SIZE).astype("float32")
    ours, theirs = (SIZE - len(np.unique(x)) for x in (noisy(0.0, key(3)), ideal))
    assert ours < 1.2 * theirs
