"""The paper's log-mel features.

The host computes them one utterance at a time, to be shared by every step that has it. Or the round
computes them, so that the host only has to decode.
"""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.features.front_end import SAMPLE_RATE, FrontEnd

MELS = 80
WINDOW, HOP, FFT_SIZE = 400, 160, 512
FRAMES_PER_SECOND = SAMPLE_RATE // HOP

# About the power that 16-bit rounding leaves in a band, so digital silence is no outlier.
_POWER_FLOOR = 1e-8
_LEAST_SPREAD = 1e-3
_FULL_SCALE = 2**15
# Slaney's mel scale is linear below 1 kHz, and logarithmic above.
_KNEE_HERTZ, _KNEE_MEL, _MELS_PER_E_FOLD = 1000, 15, 27 / np.log(6.4)
_HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)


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
    windows = np.lib.stride_tricks.sliding_window_view(audio, WINDOW)[::HOP] * _HANN
    power = np.square(np.abs(scipy.fft.rfft(windows, FFT_SIZE)))
    features = np.log(power @ _mel_filters() + _POWER_FLOOR)
    features -= features.mean()
    return features / max(features.std(), _LEAST_SPREAD)


@functools.cache
def _mel_filters() -> csr_array:
    """Triangles evenly spaced on the HTK mel scale."""
    highest_mel = np.log1p(SAMPLE_RATE / 2 / 700)
    edges = 700 * np.expm1(np.linspace(0, highest_mel, MELS + 2))
    return triangles(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE), edges).astype(np.float32)


@functools.cache
def slaney_filters(bands: int, fft_size: int) -> csr_array:
    """Triangles of equal area."""
    highest = _KNEE_MEL + _MELS_PER_E_FOLD * np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ)
    mels = np.linspace(0, highest, bands + 2)
    above_knee = np.exp((mels - _KNEE_MEL) / _MELS_PER_E_FOLD)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, above_knee)
    hertz = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)
    return triangles(hertz, edges, equal_area=True).astype(np.float32)


def triangles(bins: np.ndarray, edges: np.ndarray, equal_area: bool = False) -> csr_array:
    """A filter over each three successive edges. Sparse, which also keeps BLAS threads idle."""
    filters = [
        np.interp(bins, [low, peak, high], [0, 2 / (high - low) if equal_area else 1, 0])
        for low, peak, high in np.lib.stride_tricks.sliding_window_view(edges, 3)
    ]
    return csr_array(np.stack(filters, axis=1))


@dataclasses.dataclass(frozen=True)
class Hops(LogMel):
    """A `FrontEnd` whose frames are the 16-bit samples from each window's start to the next's."""

    channels = HOP
    dtype = np.dtype("int16")
    overhang = -(-WINDOW // HOP) - 1

    def __call__(self, audio: Float[np.ndarray, " samples"]) -> Int[np.ndarray, "hops HOP"]:
        hops = np.zeros((self.frame_count(len(audio)) + self.overhang, HOP), self.dtype)
        kept = audio[: hops.size]
        hops.reshape(-1)[: len(kept)] = kept * _FULL_SCALE  # A corpus stores 16 bits.
        return hops


def with_log_mels(batch: Batch, stride: int) -> Batch:
    """From a batch of `Hops` to that of `LogMel`. Each utterance has statistics of its own."""
    hops, frames = batch.features.astype("float32") / _FULL_SCALE, batch.features.shape[1]
    frames -= Hops.overhang
    parts = [hops[:, first : first + frames] for first in range(Hops.overhang + 1)]
    windows = jnp.concatenate(parts, axis=-1)[..., :WINDOW] * _HANN[None, None]
    power = jnp.square(jnp.abs(jnp.fft.rfft(windows, FFT_SIZE)))
    bands = jnp.matmul(power, _mel_filters().toarray(), precision="highest")
    features = jnp.log(bands + _POWER_FLOOR)

    timeline = Timeline.of(batch._replace(features=features), stride)
    features = features.reshape(len(features), -1, stride, MELS)
    features -= _utterance_mean(features, timeline)
    spread = jnp.sqrt(_utterance_mean(jnp.square(features), timeline))
    features /= jnp.maximum(spread, _LEAST_SPREAD)
    features = jnp.where(timeline.real_frames()[..., None], features, 0)
    return batch._replace(features=features.reshape(-1, frames, MELS).astype(LogMel.dtype))


def _utterance_mean(
    x: Float[Array, "rows positions stride MELS"], timeline: Timeline
) -> Float[Array, "rows positions 1 1"]:
    by_position = jnp.where(timeline.real_frames(), x.mean(axis=-1), 0).sum(axis=-1)
    in_slot = jax.nn.one_hot(timeline.slot, timeline.frames.shape[1], dtype=bool)
    totals = jnp.where(in_slot, by_position[..., None], 0).sum(axis=1)
    return timeline.spread(totals / jnp.maximum(timeline.frames, 1))[..., None, None]
