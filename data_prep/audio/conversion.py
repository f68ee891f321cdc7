"""From any rate, level and channels to a waveform that 16 bits can hold, and what that cost."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .stored import FULL_SCALE, SAMPLE_RATE, Waveform

Block = NDArray[np.float32]  # [channels, samples], with full scale at ±1

# Below this peak, fewer than six of the 16 bits would be in use.
_LEAST_PEAK = 2**-9
_RAISED_PEAK = 0.25


class Sound(NamedTuple):
    """`notes` tell the user of each step that did more than convert."""

    waveform: Waveform
    notes: tuple[str, ...] = ()


def converted(samples: Block, rate: float, gain: float = 1) -> Sound:
    mixed = _mixed(samples)
    resampled = _resampled(mixed.waveform, rate)
    levelled = _levelled(resampled.waveform if gain == 1 else gain * resampled.waveform)
    return Sound(levelled.waveform, mixed.notes + resampled.notes + levelled.notes)


def _mixed(samples: Block) -> Sound:
    if len(samples) == 1:
        return Sound(samples[0])
    mean, powers = samples.mean(axis=0), [_power(channel) for channel in samples]
    if_unrelated = sum(powers) / len(powers) ** 2
    if _power(mean) >= if_unrelated / 2:
        return Sound(mean)
    return Sound(samples[np.argmax(powers)], ("its channels cancel, so the loudest was taken",))


def _resampled(waveform: Waveform, rate: float) -> Sound:
    if rate == SAMPLE_RATE:
        return Sound(waveform)
    import soxr

    resampled = soxr.resample(waveform, rate, SAMPLE_RATE)
    if resampled.size and _power(resampled) < _power(waveform) / 4:
        return Sound(resampled, ("most of its sound lay above 8 kHz, and is lost",))
    return Sound(resampled)


def _levelled(waveform: Waveform) -> Sound:
    peak = float(max(waveform.max(initial=0), -waveform.min(initial=0)))
    if peak == 0:
        return Sound(waveform, ("it is silent",))
    if peak > 1:
        return Sound(waveform / peak, ("it passed full scale, and was turned down",))
    if peak < _LEAST_PEAK and np.any(waveform * FULL_SCALE % 1):
        raised = (waveform.astype(float) * (_RAISED_PEAK / peak)).astype(np.float32)
        return Sound(raised, ("it was too quiet for 16 bits, and was turned up",))
    return Sound(waveform)


def _power(waveform: Waveform) -> float:
    return float(np.einsum("i,i", waveform, waveform)) / len(waveform)  # BLAS would start threads.
