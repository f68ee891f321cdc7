"""The filter: how the vocal tract shapes each source over the course of a word."""

import functools

import numpy as np
from numpy.typing import NDArray

from .lexicon import PHONES, PRONUNCIATIONS, Phone

Gains = NDArray[np.float32]  # [frames, frequencies]

# A word is worked out once, on this grid. Speakers then stretch it in time and in frequency.
_STEPS = 128
_GRID_HZ = 10.0
_FREQUENCIES_HZ = np.arange(0, 10_000, _GRID_HZ)

# Formants glide from phone to phone, while sources switch quickly. In steps.
_GLIDE = 31
_SWITCH = 7

_F4_HZ = 3500.0
_BANDWIDTHS_HZ = (110.0, 140.0, 190.0, 280.0)
_FORMANT_LEVELS = (1.0, 0.6, 0.3, 0.12)


def word_gains(word: str, frames: int, frequencies_hz: NDArray[np.float64]) -> tuple[Gains, Gains]:
    """The gains for the glottal source and for noise, with `word` spread over `frames`."""
    steps = np.linspace(0, _STEPS - 1, frames).round().astype(int)
    columns = (frequencies_hz / _GRID_HZ).round().astype(int)
    voiced, unvoiced = _word_tables(word)[:, steps].take(columns, axis=2, mode="clip")
    return voiced, unvoiced


@functools.cache
def _word_tables(word: str) -> NDArray[np.float32]:
    names, shares = zip(*PRONUNCIATIONS[word], strict=True)
    ends = np.cumsum(shares) / sum(shares)
    current = ends.searchsorted((np.arange(_STEPS) + 0.5) / _STEPS)
    targets = dict(zip(Phone._fields, np.array([PHONES[n] for n in names])[current].T, strict=True))

    def track(field: str, width: int, beyond: str = "edge") -> NDArray[np.float64]:
        window = np.hanning(width)
        padded = np.pad(targets[field], width // 2, beyond)  # type: ignore[call-overload]
        return np.convolve(padded, window / window.sum(), "valid")[:, None]

    def source(field: str) -> NDArray[np.float64]:
        return track(field, _SWITCH, beyond="constant")  # fades from and to silence

    formants = (track("f1_hz", _GLIDE), track("f2_hz", _GLIDE), track("f3_hz", _GLIDE), _F4_HZ)
    tract = sum(
        level * _resonance(centre, bandwidth)
        for centre, bandwidth, level in zip(formants, _BANDWIDTHS_HZ, _FORMANT_LEVELS, strict=True)
    )
    offset = _FREQUENCIES_HZ - track("frication_hz", 3)
    constriction = 1 / (1 + (offset / track("frication_width_hz", 3)) ** 2)
    voiced = source("voicing") * tract
    unvoiced = source("aspiration") * tract + source("frication") * constriction
    return np.array([voiced, unvoiced], np.float32)


def _resonance(centre_hz: NDArray[np.float64] | float, bandwidth_hz: float) -> NDArray[np.float64]:
    """The magnitude response of a two-pole resonator, scaled to 1 at its centre."""
    response = centre_hz**2 - _FREQUENCIES_HZ**2 + 1j * bandwidth_hz * _FREQUENCIES_HZ
    return centre_hz * bandwidth_hz / np.abs(response)
