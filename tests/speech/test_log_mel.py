import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose

from fl_jax.speech.features.log_mel import LogMel, log_mel


def test_features_equal_a_spectrogram_through_mel_triangles():
    audio = 0.1 * np.random.default_rng(0).normal(size=8000) * np.hanning(8000) ** 0.3
    window = scipy.signal.get_window("hann", 400)
    hertz, _, spectrum = scipy.signal.stft(
        audio, 16000, window, 400, 240, 512, boundary=None, padded=False
    )
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 82) / 2595) - 1)
    low, centre, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    filters = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clip(0)
    expected = np.log(filters @ np.abs(spectrum * window.sum()) ** 2 + 1e-8).T
    assert_allclose(log_mel(audio), (expected - expected.mean()) / expected.std(), atol=1e-3)


@pytest.mark.parametrize("samples", [1, 399, 400, 559, 560, 16000])
def test_any_length_of_silence_gives_finite_frames(samples):
    features = log_mel(np.zeros(samples))
    assert features.shape == (LogMel(3).frame_count(samples), 80)
    assert np.abs(features).max() < 0.01
