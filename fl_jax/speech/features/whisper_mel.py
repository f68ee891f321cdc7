"""Whisper's log-mel features, which always cover a whole window of 30 s."""

import dataclasses

import numpy as np
import scipy.fft
import scipy.signal
from jaxtyping import Float

from fl_jax.speech.features.front_end import SAMPLE_RATE, FrontEnd
from fl_jax.speech.features.log_mel import slaney_filters

_FFT_SIZE, _HOP = 400, 160
_POWER_FLOOR = 1e-10
_DECADES_KEPT = 8
# The frames over which loudness is averaged: longer than the gap within a word before a `p`.
_PAUSE_FRAMES = 31


@dataclasses.dataclass(frozen=True)
class WhisperMel(FrontEnd):
    """Audio that outlasts a window is cut at pauses, and each piece has its own.

    Attributes:
      window: The frames that the model hears at once.
      fill: The most of a window that such pieces take on average. The rest lets each cut move.
    """

    channels: int
    window: int
    fill: float = 0.8
    stride = 2
    frames_per_second = SAMPLE_RATE // _HOP
    cacheable = False

    def frame_count(self, samples: np.ndarray | int) -> np.ndarray:
        windows = samples / (self.window * _HOP)
        return self.window * np.where(windows > 1, np.ceil(windows / self.fill), 1).astype(int)

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames mels"]:
        pieces = np.split(np.asarray(audio), self.cuts(audio))
        return np.concatenate([self._of_window(piece) for piece in pieces]).astype(self.dtype)

    @property
    def settings(self) -> dict[str, float]:
        """What it computes, by the keys of transformers' feature extractor."""
        return {
            "feature_size": self.channels,
            "sampling_rate": SAMPLE_RATE,
            "n_fft": _FFT_SIZE,
            "hop_length": _HOP,
            "chunk_length": self.window / self.frames_per_second,
            "dither": 0,
            "padding_value": 0,
        }

    def cuts(self, audio: Float[np.ndarray, " samples"]) -> list[int]:
        """Near each of the cuts that would make equal pieces, the middle of the quietest moment."""
        count = int(self.frame_count(len(audio))) // self.window
        if count == 1:
            return []
        frames = np.reshape(audio[: len(audio) // _HOP * _HOP], (-1, _HOP))
        loudness = np.convolve(frames.std(axis=1), np.hanning(_PAUSE_FRAMES), mode="same")
        piece = len(frames) / count
        reach = max(int((self.window - piece) / 2) - 2, 0)
        firsts = (round(number * piece) - reach for number in range(1, count))
        return [_HOP * (x + int(loudness[x : x + 2 * reach + 1].argmin())) for x in firsts]

    def _of_window(self, audio: np.ndarray) -> np.ndarray:
        audio = np.pad(audio.astype(self.dtype), (0, self.window * _HOP - len(audio)))
        centred = np.pad(audio, _FFT_SIZE // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, _FFT_SIZE)[::_HOP][:-1]
        taper = scipy.signal.get_window("hann", _FFT_SIZE).astype(self.dtype)
        power = np.square(np.abs(scipy.fft.rfft(frames * taper)))
        level = np.log10(np.maximum(power @ slaney_filters(self.channels, _FFT_SIZE), _POWER_FLOOR))
        return np.maximum(level, level.max() - _DECADES_KEPT) / 4 + 1
