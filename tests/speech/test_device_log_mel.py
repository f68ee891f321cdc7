import jax
import numpy as np
import pytest

from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.log_mel import Hops, LogMel, with_log_mels
from tests.speech.rows import fill

on_device = jax.jit(with_log_mels, static_argnums=1)


def packed(rows, front_end):
    batch = Batch.of_rows([], [], Shape(3, 60, 3, 5), front_end)
    for number, clips in enumerate(rows):
        content = [(front_end(clip), np.ones(1), 0) for clip in clips]
        fill(batch, number, content, front_end)
    return batch


@pytest.mark.parametrize("seed", range(5))
def test_the_device_gives_the_hosts_features_whatever_shares_a_row(seed):
    rng = np.random.default_rng(seed)

    def clip(samples, loudness):
        return rng.integers(-loudness, loudness + 1, samples) / np.float32(2**15)

    loud, quiet = clip(rng.integers(400, 9000), 32767), clip(rng.integers(400, 9000), 30)
    fills_the_row = clip(400 + 160 * 179 + 159, 1000)
    rows = [[loud, quiet, clip(rng.integers(1, 400), 1000)], [fills_the_row]]
    found, expected = on_device(packed(rows, Hops(3)), 3), packed(rows, LogMel(3))
    assert np.array_equal(found.frames, expected.frames)
    np.testing.assert_allclose(found.features, expected.features, atol=0.005)


def test_silence_has_features_of_zero():
    batch = on_device(packed([[np.zeros(4000, "float32")]], Hops(3)), 3)
    assert np.abs(batch.features).max() < 0.01
