"""Kaldi's log-mel features, with each band normalised over its clip, as w2v-BERT hears them."""

import dataclasses
import functools

import numpy as np
import scipy.fft
import scipy.sparse
from jaxtyping import Float

from fl_jax.speech.features.front_end import SAMPLE_RATE, FrontEnd
from fl_jax.speech.features.log_mel import FFT_SIZE, FRAMES_PER_SECOND, HOP, WINDOW, triangles

_PRE_EMPHASIS = 0.97
_LOWEST_HERTZ = 20
_FULL_SCALE = 2**15  # Kaldi reads 16-bit integers, which matters beside the floor.
_POWER_FLOOR, _VARIANCE_FLOOR = np.finfo(np.float32).eps, 1e-7


@dataclasses.dataclass(frozen=True)
class KaldiMel(FrontEnd):
    """A clip that is shorter than a window has one frame of zeros."""

    channels: int
    stride: int
    frames_per_second = FRAMES_PER_SECOND

    def frame_count(self, samples: np.ndarray | int) -> np.ndarray:
        return np.maximum((samples - WINDOW) // HOP + 1, 1)

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames mels"]:
        if self.frame_count(len(audio)) == 1:
            return np.zeros((1, self.channels), self.dtype)
        samples = _FULL_SCALE * np.asarray(audio, np.float64)
        frames = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP]
        frames = frames - frames.mean(axis=1, keepdims=True)
        frames -= _PRE_EMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
        frames *= np.hanning(WINDOW) ** 0.85  # Povey's window.
        power = np.square(np.abs(scipy.fft.rfft(frames, FFT_SIZE)))
        level = np.log(np.maximum(power @ _filters(self.channels), _POWER_FLOOR))
        spread = np.sqrt(level.var(axis=0, ddof=1) + _VARIANCE_FLOOR)
        return ((level - level.mean(axis=0)) / spread).astype(self.dtype)


@functools.cache
def _filters(bands: int) -> scipy.sparse.csr_array:
    """Triangles of equal height, which are straight on the mel scale."""

    def mel(hertz: np.ndarray | float) -> np.ndarray:
        return np.log1p(hertz / 700)

    edges = np.linspace(mel(_LOWEST_HERTZ), mel(SAMPLE_RATE / 2), bands + 2)
    return triangles(mel(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)), edges)
