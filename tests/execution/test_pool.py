import jax
import numpy as np
import pytest

from fl_jax.execution.pool import Pool


@pytest.mark.parametrize("seed", range(6))
def test_a_device_lays_out_what_the_host_would_have_written(seed):
    rng = np.random.default_rng(seed)
    examples = [rng.integers(1, 99, (rng.integers(1, 9), 2), "int16") for _ in range(4)]
    expected, pool = np.zeros((4, 3, 10, 2), "int16"), Pool(120, 2, np.dtype("int16"))
    for batch, row in rng.permutation(list(np.ndindex(4, 3)))[: 2 * seed]:
        example = examples[rng.integers(4)]
        start = rng.integers(10 - len(example) + 1)
        for view in (expected[batch], pool.view(60 * batch, (3, 10, 2))):
            view[row, start : start + len(example)] = example
    np.testing.assert_array_equal(pool.buffer_on(jax.devices()[1])[0], expected.ravel())


def test_an_example_is_sent_once_however_often_it_is_used(monkeypatch):
    sent, device_put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, to: sent.append(x) or device_put(x, to))
    pool, example = Pool(800, 1, np.dtype("int16")), np.ones((80, 1), "int16")
    for step in range(10):
        pool.place(example, 80 * step)
    assert pool.buffer_on(jax.devices()[0]).sum() == 800
    assert (len(sent[0][0]), sent[0][0].sum()) == (100, 80)
