"""Words to waveforms: glottal pulses and noise, filtered frame by frame.

The filter is applied to short-time spectra, since a recursive filter whose coefficients keep
changing would need a Python loop. Takes are synthesised end to end and then cut apart: on arrays
as short as one take, threads spend their time waiting for the interpreter's lock.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from ..audio.stored import SAMPLE_RATE, Waveform
from . import tract

Spectra = NDArray[np.complex64]  # [frames, frequencies]

_HOP = 160  # 10 ms; frames are twice as long
_FRAMES_PER_SECOND = SAMPLE_RATE / _HOP
# Applied before and after filtering. Its squares, half a frame apart, add up to 1.
_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP) + 0.5) / (2 * _HOP)).astype(np.float32)
_FREQUENCIES_HZ = np.fft.rfftfreq(2 * _HOP, 1 / SAMPLE_RATE)
_OCTAVES_FROM_1_KHZ = np.log2(np.maximum(_FREQUENCIES_HZ, 200) / 1000)

_PAUSE_SECONDS = (0.02, 0.04)  # before, between and after the words
_NOISE_FRAMES = 8192


@dataclass(frozen=True, slots=True)
class Voice:
    pitch_hz: float
    formant_scale: float  # the inverse of the vocal tract's length, relative to a man's
    word_seconds: float
    breathiness: float  # noise in voiced sounds, as a share of their amplitude
    tilt_db_per_octave: float
    peak: float  # of the waveform, where full scale is 1
    noise_db: float  # the background's spectral level, relative to a vowel's strongest formant

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        # Short tracts tend to go with high voices.
        smallness = rng.uniform()
        return cls(
            pitch_hz=90 * 2 ** (1.2 * smallness + rng.uniform(-0.15, 0.25)),
            formant_scale=0.85 * 1.55**smallness * rng.uniform(0.95, 1.05),
            word_seconds=rng.uniform(0.27, 0.37),
            breathiness=rng.uniform(0.02, 0.25),
            tilt_db_per_octave=rng.uniform(-3, 3),
            peak=10 ** (rng.uniform(-24, -4) / 20),
            noise_db=rng.uniform(-56, -40),
        )


class Take(NamedTuple):
    words: Sequence[str]
    voice: Voice


def speak(takes: Sequence[Take], rng: np.random.Generator) -> list[Waveform]:
    """A waveform for each take. Timing, intonation and noise differ from take to take."""
    voices = [take.voice for take in takes]
    timings = [_timing(take, rng) for take in takes]
    frames = np.array([sum(length for _, length in timing) for timing in timings])

    def each_frame(values: list[float] | list[NDArray[np.float64]]) -> NDArray[np.float32]:
        return np.array(values, np.float32).reshape(len(takes), -1).repeat(frames, axis=0)

    scales = [voice.formant_scale * rng.uniform(0.98, 1.02) for voice in voices]
    voiced, unvoiced = tract.gains(timings, _FREQUENCIES_HZ / np.array(scales)[:, None])
    unvoiced += voiced * each_frame([voice.breathiness for voice in voices])
    unvoiced += each_frame([10 ** (voice.noise_db / 20) for voice in voices])

    spectra = _analyse(_glottal_pulses(_intonation(voices, frames, rng)))
    spectra *= voiced
    spectra += unvoiced * _white_noise(len(spectra), rng)
    spectra *= each_frame(
        [10 ** (voice.tilt_db_per_octave * _OCTAVES_FROM_1_KHZ / 20) for voice in voices]
    )
    return _cut_apart(_overlap_add(spectra), frames, [voice.peak for voice in voices])


def _timing(take: Take, rng: np.random.Generator) -> tract.Timing:
    seconds = [(tract.PAUSE, rng.uniform(*_PAUSE_SECONDS))]
    for word in take.words:
        seconds.append((word, take.voice.word_seconds * rng.uniform(0.92, 1.08)))
        seconds.append((tract.PAUSE, rng.uniform(*_PAUSE_SECONDS)))
    return [(word, round(length * _FRAMES_PER_SECOND)) for word, length in seconds]


def _intonation(
    voices: Sequence[Voice], frames: NDArray[np.int64], rng: np.random.Generator
) -> NDArray[np.float64]:
    """The pitch of every frame, in Hz. Within a take it drifts, mostly down, and wavers."""
    contours = rng.uniform((-0.05, -0.25, 1, 0), (0.15, 0.05, 3, 1), (len(voices), 4))
    offset, slope, waver_hz, phase = contours.repeat(frames, axis=0).T
    seconds = np.concatenate([np.arange(count) for count in frames]) / _FRAMES_PER_SECOND
    octaves = offset + slope * seconds + 0.06 * np.sin(2 * np.pi * (waver_hz * seconds + phase))
    return np.repeat([voice.pitch_hz for voice in voices], frames) * 2**octaves


def _glottal_pulses(pitch_hz: NDArray[np.float64]) -> Waveform:
    """A pulse train of about unit power that follows the pitch."""
    centres = _HOP * np.arange(1, len(pitch_hz) + 1)
    cycles = np.cumsum(pitch_hz) / _FRAMES_PER_SECOND
    instants = np.interp(np.arange(cycles[0], cycles[-1]), cycles, centres)
    heights = np.sqrt(SAMPLE_RATE / np.interp(instants, centres, pitch_hz))

    # A pulse that falls between two samples is shared by them, or the voice would sound rough.
    before = instants.astype(int)
    lateness = instants - before
    pulses = np.zeros(centres[-1] + _HOP, np.float32)
    pulses[before] = heights * (1 - lateness)
    pulses[before + 1] = heights * lateness
    return pulses


def _white_noise(frames: int, rng: np.random.Generator) -> Spectra:
    """Noise of unit power. Picking frames from a stock is much faster than drawing every value."""
    return _noise_stock().take(rng.integers(_NOISE_FRAMES, size=frames), axis=0)


@functools.cache
def _noise_stock() -> Spectra:
    shape = (_NOISE_FRAMES, 2 * len(_FREQUENCIES_HZ))
    return np.random.default_rng(0).normal(0, 0.5**0.5, shape).astype(np.float32).view(np.complex64)


def _analyse(signal: Waveform) -> Spectra:
    frames = np.lib.stride_tricks.sliding_window_view(signal, 2 * _HOP)[::_HOP]
    return scipy.fft.rfft(frames * _WINDOW, norm="ortho")


def _overlap_add(spectra: Spectra) -> NDArray[np.float32]:
    """The samples between each frame's centre and the next one's, as [frames - 1, hop]."""
    frames = scipy.fft.irfft(spectra, norm="ortho")
    frames *= _WINDOW
    return frames[:-1, _HOP:] + frames[1:, :_HOP]


def _cut_apart(
    hops: NDArray[np.float32], frames: NDArray[np.int64], peaks: Sequence[float]
) -> list[Waveform]:
    """Drops the hops in which two takes overlap, and brings each take to its level."""
    ends = np.cumsum(frames)
    takes = [hops[end - count : end - 1].ravel() for end, count in zip(ends, frames, strict=True)]
    return [take * (peak / np.abs(take).max()) for take, peak in zip(takes, peaks, strict=True)]
