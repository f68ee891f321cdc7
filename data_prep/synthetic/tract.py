"""The filter: how the vocal tract shapes each source over the course of a word."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .lexicon import PHONES, PRONUNCIATIONS, Phone

Timing = Sequence[tuple[str, int]]  # words and pauses, each with its frames (two or more)
PAUSE = ""

_WORDS = (PAUSE, *PRONUNCIATIONS)

# A word is worked out once, on this grid. Speakers then stretch it in time and in frequency.
_STEPS = 128
_GRID_HZ = 20.0
_FREQUENCIES_HZ = np.arange(0, 10_000, _GRID_HZ)

# Formants glide from phone to phone, while sources switch quickly. In steps.
_GLIDE = 31
_SWITCH = 7

_BANDWIDTHS_HZ = (110.0, 140.0, 190.0, 280.0)
_FORMANT_LEVELS = (1.0, 0.6, 0.3, 0.12)


def gains(timings: Sequence[Timing], frequencies_hz: NDArray[np.float64]) -> NDArray[np.float32]:
    """The gains for the glottal source and for noise, over several takes end to end.

    Args:
        timings: What each take says, and how fast.
        frequencies_hz: Where to sample each take's spectrum, as [takes, frequencies].

    Returns:
        An array [2, frames, frequencies].
    """
    rows = [
        _WORDS.index(word) * _STEPS + np.arange(frames) * (_STEPS - 1) // (frames - 1)
        for timing in timings
        for word, frames in timing
    ]
    columns = np.rint(frequencies_hz / _GRID_HZ).astype(int).clip(max=len(_FREQUENCIES_HZ) - 1)
    cells = columns.repeat([sum(frames for _, frames in timing) for timing in timings], axis=0)
    cells += np.concatenate(rows)[:, None] * len(_FREQUENCIES_HZ)
    return _table().take(cells, axis=1)


@functools.cache
def _table() -> NDArray[np.float32]:
    """The gains of every word, as [2, words × steps × frequencies]."""
    pause = np.zeros((2, _STEPS, len(_FREQUENCIES_HZ)), np.float32)
    words = [pause if word == PAUSE else _word_gains(word) for word in _WORDS]
    return np.stack(words, axis=1).reshape(2, -1)


def _word_gains(word: str) -> NDArray[np.float32]:
    names, shares = zip(*PRONUNCIATIONS[word], strict=True)
    ends = np.cumsum(shares) / sum(shares)
    current = ends.searchsorted((np.arange(_STEPS) + 0.5) / _STEPS)
    targets = dict(zip(Phone._fields, np.array([PHONES[n] for n in names])[current].T, strict=True))

    def track(
        field: str, width: int, beyond: Literal["edge", "constant"] = "edge"
    ) -> NDArray[np.float64]:
        window = np.hanning(width)
        padded = np.pad(targets[field], width // 2, beyond)
        return np.convolve(padded, window / window.sum(), "valid")[:, None]

    def source(field: str) -> NDArray[np.float64]:
        return track(field, _SWITCH, beyond="constant")  # fades from and to silence

    formants = [track(field, _GLIDE) for field in ("f1_hz", "f2_hz", "f3_hz", "f4_hz")]
    tract = sum(
        level * _resonance(centre, bandwidth)
        for centre, bandwidth, level in zip(formants, _BANDWIDTHS_HZ, _FORMANT_LEVELS, strict=True)
    )
    offset = _FREQUENCIES_HZ - track("frication_hz", 3)
    constriction = 1 / (1 + (offset / track("frication_width_hz", 3)) ** 2)
    voiced = source("voicing") * tract
    unvoiced = source("aspiration") * tract + source("frication") * constriction
    return np.array([voiced, unvoiced], np.float32)


def _resonance(centre_hz: NDArray[np.float64], bandwidth_hz: float) -> NDArray[np.float64]:
    """The magnitude response of a two-pole resonator, scaled to 1 at its centre."""
    response = centre_hz**2 - _FREQUENCIES_HZ**2 + 1j * bandwidth_hz * _FREQUENCIES_HZ
    return centre_hz * bandwidth_hz / np.abs(response)
