"""Log-mel features computed inside the round, so that the host only has to decode."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fl_jax.speech.batch import Batch, Timeline
from fl_jax.speech.features import log_mel
from fl_jax.speech.features.log_mel import FFT_SIZE, HOP, MELS, WINDOW, LogMel

_FULL_SCALE = 2**15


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
    windows = jnp.concatenate(parts, axis=-1)[..., :WINDOW] * log_mel.hann()[None, None]
    power = jnp.square(jnp.abs(jnp.fft.rfft(windows, FFT_SIZE)))
    bands = jnp.matmul(power, log_mel.mel_filters().toarray(), precision="highest")
    features = jnp.log(bands + log_mel.POWER_FLOOR)

    timeline = Timeline.of(batch._replace(features=features), stride)
    features = features.reshape(len(features), -1, stride, MELS)
    features -= _utterance_mean(features, timeline)
    spread = jnp.sqrt(_utterance_mean(jnp.square(features), timeline))
    features /= jnp.maximum(spread, log_mel.LEAST_SPREAD)
    features = jnp.where(timeline.real_frames()[..., None], features, 0)
    return batch._replace(features=features.reshape(-1, frames, MELS).astype(LogMel.dtype))


def _utterance_mean(
    x: Float[Array, "rows positions stride MELS"], timeline: Timeline
) -> Float[Array, "rows positions 1 1"]:
    by_position = jnp.where(timeline.real_frames(), x.mean(axis=-1), 0).sum(axis=-1)
    in_slot = jax.nn.one_hot(timeline.slot, timeline.frames.shape[1], dtype=bool)
    totals = jnp.where(in_slot, by_position[..., None], 0).sum(axis=1)
    return timeline.spread(totals / jnp.maximum(timeline.frames, 1))[..., None, None]
