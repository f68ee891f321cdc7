"""Log-mel features on the host, one utterance at a time, to be shared by every step that has it."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np
import scipy.fft
from jaxtyping import Float
from scipy.sparse import csr_array

from fl_jax.speech.features.front_end import SAMPLE_RATE, FrontEnd

MELS = 80
WINDOW, HOP, FFT_SIZE = 400, 160, 512
FRAMES_PER_SECOND = SAMPLE_RATE // HOP

# About the power that 16-bit rounding leaves in a band, so digital silence is no outlier.
POWER_FLOOR = 1e-8
LEAST_SPREAD = 1e-3


@dataclasses.dataclass(frozen=True)
class LogMel(FrontEnd):
    """`log_mel` as a `FrontEnd`, for a model with one position for every `stride` frames."""

    stride: int
    channels = MELS
    dtype: ClassVar[np.dtype] = np.dtype("float16")
    frames_per_second = FRAMES_PER_SECOND

    def frame_count(self, samples: np.ndarray | int) -> np.ndarray:
        """Audio that is shorter than one window still gives a frame."""
        return 1 + np.maximum(samples - WINDOW, 0) // HOP

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames mels"]:
        return log_mel(audio).astype(self.dtype)


def log_mel(audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames mels"]:
    """80 bands of 25 ms windows every 10 ms, with zero mean and unit variance over all of them."""
    audio = np.asarray(audio, np.float32)
    if len(audio) < WINDOW:
        audio = np.pad(audio, (0, WINDOW - len(audio)))
    windows = np.lib.stride_tricks.sliding_window_view(audio, WINDOW)[::HOP] * hann()
    power = np.square(np.abs(scipy.fft.rfft(windows, FFT_SIZE)))
    features = np.log(power @ mel_filters() + POWER_FLOOR)
    features -= features.mean()
    return features / max(features.std(), LEAST_SPREAD)


@functools.cache
def hann() -> np.ndarray:
    return np.hanning(WINDOW + 1)[:-1].astype(np.float32)


@functools.cache
def mel_filters() -> csr_array:
    """Triangles evenly spaced on the HTK mel scale."""
    highest_mel = np.log1p(SAMPLE_RATE / 2 / 700)
    edges = 700 * np.expm1(np.linspace(0, highest_mel, MELS + 2))
    return triangles(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE), edges).astype(np.float32)


def triangles(bins: np.ndarray, edges: np.ndarray, equal_area: bool = False) -> csr_array:
    """A filter over each three successive edges. Sparse, which also keeps BLAS threads idle."""
    filters = [
        np.interp(bins, [low, peak, high], [0, 2 / (high - low) if equal_area else 1, 0])
        for low, peak, high in np.lib.stride_tricks.sliding_window_view(edges, 3)
    ]
    return csr_array(np.stack(filters, axis=1))
