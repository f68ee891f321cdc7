"""Whisper's log-mel features, which always cover a whole window of 30 s."""

import dataclasses
import functools

import numpy as np
import scipy.fft
import scipy.signal
import scipy.sparse
from jaxtyping import Float

from fl_jax.speech.front_end import SAMPLE_RATE

_FFT_SIZE, _HOP = 400, 160
_POWER_FLOOR = 1e-10
_DECADES_KEPT = 8

# Slaney's mel scale is linear below 1 kHz, and logarithmic above.
_KNEE_HERTZ, _KNEE_MEL, _MELS_PER_E_FOLD = 1000, 15, 27 / np.log(6.4)


@dataclasses.dataclass(frozen=True)
class WhisperMel:
    """A `FrontEnd`. Audio that outlasts a window is cut into equal pieces, each with its own.

    Attributes:
      window: The frames that the model hears at once.
    """

    channels: int
    window: int
    stride = 2
    dtype = np.dtype("float32")
    overhang = 0
    frames_per_second = SAMPLE_RATE // _HOP
    cacheable = False

    def frame_count(self, samples: np.ndarray | int) -> np.ndarray:
        return self.window * np.maximum(-(-samples // (self.window * _HOP)), 1)

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames mels"]:
        pieces = np.array_split(np.asarray(audio), self.frame_count(len(audio)) // self.window)
        return np.concatenate([self._of_window(piece) for piece in pieces]).astype(self.dtype)

    def _of_window(self, audio: np.ndarray) -> np.ndarray:
        audio = np.pad(audio.astype(self.dtype), (0, self.window * _HOP - len(audio)))
        centred = np.pad(audio, _FFT_SIZE // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, _FFT_SIZE)[::_HOP][:-1]
        taper = scipy.signal.get_window("hann", _FFT_SIZE).astype(self.dtype)
        power = np.square(np.abs(scipy.fft.rfft(frames * taper)))
        level = np.log10(np.maximum(power @ _filters(self.channels), _POWER_FLOOR))
        return np.maximum(level, level.max() - _DECADES_KEPT) / 4 + 1


@functools.cache
def _filters(bands: int) -> scipy.sparse.csr_array:
    """Triangles of equal area."""
    highest = _KNEE_MEL + _MELS_PER_E_FOLD * np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ)
    mels = np.linspace(0, highest, bands + 2)
    above_knee = np.exp((mels - _KNEE_MEL) / _MELS_PER_E_FOLD)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, above_knee)
    hertz = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(hertz, corners, [0, 2 / (corners[2] - corners[0]), 0])
        for corners in np.lib.stride_tricks.sliding_window_view(edges, 3)
    ]
    return scipy.sparse.csr_array(np.stack(triangles, axis=1).astype(np.float32))
