import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from fl_jax.speech.draws import derive, dropout, uniform

SEEDS = derive(jnp.uint32(7), jnp.arange(500))


def test_draws_are_uniform():
    assert scipy.stats.kstest(np.ravel(uniform(SEEDS, 200)), "uniform").pvalue > 0.001


@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_dropout_keeps_the_mean_and_draws_independently(rate):
    x = np.asarray(dropout(jnp.ones((500, 400)), rate, SEEDS))
    assert np.unique(x) == pytest.approx([0, 1 / (1 - rate)])
    assert (x == 0).mean() == pytest.approx(rate, abs=0.003)
    for shift in [(0, 1), (1, 0), (1, 1), (1, -1), (0, 64)]:
        assert abs(np.corrcoef(x.ravel(), np.roll(x, shift, (0, 1)).ravel())[0, 1]) < 0.01
