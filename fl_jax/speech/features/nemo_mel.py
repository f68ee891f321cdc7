"""NeMo's log-mel features, with each band normalised over its clip, as Parakeet hears them."""

import dataclasses

import numpy as np
import scipy.fft
from jaxtyping import Float

from fl_jax.speech.features.front_end import SAMPLE_RATE, FrontEnd
from fl_jax.speech.features.log_mel import FFT_SIZE, FRAMES_PER_SECOND, HOP, WINDOW, slaney_filters

_PRE_EMPHASIS = 0.97
_POWER_FLOOR, _SPREAD_FLOOR = 2**-24, 1e-5
_SYMMETRIC_HANN = np.hanning(WINDOW).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class NemoMel(FrontEnd):
    """A clip that is too short to have a spread has one frame of zeros."""

    channels: int
    stride: int
    frames_per_second = FRAMES_PER_SECOND

    def frame_count(self, samples: np.ndarray | int) -> np.ndarray:
        return np.maximum(samples // HOP, 1)

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames mels"]:
        if (count := self.frame_count(len(audio))) == 1:
            return np.zeros((1, self.channels), self.dtype)
        audio = np.asarray(audio, self.dtype)
        emphasised = np.append(audio[:1], audio[1:] - _PRE_EMPHASIS * audio[:-1])
        centred = np.pad(emphasised, WINDOW // 2)
        frames = np.lib.stride_tricks.sliding_window_view(centred, WINDOW)[::HOP][:count]
        power = np.square(np.abs(scipy.fft.rfft(frames * _SYMMETRIC_HANN, FFT_SIZE)))
        # In float64, or a silent band's rounding errors would be scaled up to a spread of 1.
        level = np.log(power @ slaney_filters(self.channels, FFT_SIZE) + _POWER_FLOOR, dtype=float)
        spread = level.std(axis=0, ddof=1) + _SPREAD_FLOOR
        return ((level - level.mean(axis=0)) / spread).astype(self.dtype)

    @property
    def settings(self) -> dict[str, float]:
        """What it computes, by the keys of transformers' feature extractor."""
        return {
            "feature_size": self.channels,
            "sampling_rate": SAMPLE_RATE,
            "n_fft": FFT_SIZE,
            "win_length": WINDOW,
            "hop_length": HOP,
            "preemphasis": _PRE_EMPHASIS,
        }
