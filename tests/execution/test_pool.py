import jax
import numpy as np
import pytest

from fl_jax.execution.pool import Copies, laid_out


@pytest.mark.parametrize("seed", range(6))
def test_a_device_lays_out_what_the_host_would_have_written(seed):
    rng = np.random.default_rng(seed)
    pool, expected = rng.integers(1, 99, (30, 2), "int16"), np.zeros((120, 2), "int16")
    length = rng.integers(1, 9, 2 * seed)
    target = 10 * rng.permutation(12)[: 2 * seed] + rng.integers(10 - length + 1)
    copies = Copies(target, rng.integers(30 - length + 1), length)
    for to, source, count in zip(*copies, strict=True):
        expected[to : to + count] = pool[source : source + count]
    found = laid_out(jax.device_put(pool, jax.devices()[1]), copies, 120, most_copies=12)
    assert found.devices() == {jax.devices()[1]}
    np.testing.assert_array_equal(found[0], expected.ravel())
