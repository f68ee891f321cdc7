"""Words to a waveform: glottal pulses and noise, filtered frame by frame.

The filter is applied to short-time spectra. A recursive filter whose coefficients keep changing
would need a Python loop, and a corpus has tens of thousands of utterances.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..audio import SAMPLE_RATE, Waveform
from .tract import Gains, word_gains
from .voice import Voice

_HOP = 160  # 10 ms; frames are twice as long
_FRAMES_PER_SECOND = SAMPLE_RATE / _HOP
# Applied before and after filtering. Its squares, half a frame apart, add up to 1.
_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP) + 0.5) / (2 * _HOP)).astype(np.float32)
_FREQUENCIES_HZ = np.fft.rfftfreq(2 * _HOP, 1 / SAMPLE_RATE)
_OCTAVES_FROM_1_KHZ = np.log2(np.maximum(_FREQUENCIES_HZ, 200) / 1000).astype(np.float32)

_PAUSE_FRAMES = (2, 5)  # before, between and after the words; the upper end is excluded


def speak(words: Sequence[str], voice: Voice, rng: np.random.Generator) -> Waveform:
    """One take of `words`. Timing, intonation and noise differ from take to take."""
    voiced, unvoiced = _articulate(words, voice, rng)
    frames = len(voiced)
    background = 10 ** (voice.noise_db / 20)
    spectra = voiced * _analyse(_glottal_pulses(frames, voice, rng))
    spectra += (unvoiced + voice.breathiness * voiced + background) * _white_noise(frames, rng)
    spectra *= 10 ** (voice.tilt_db_per_octave / 20 * _OCTAVES_FROM_1_KHZ)
    waveform = _overlap_add(spectra)
    return waveform * (voice.peak / np.abs(waveform).max())


def _articulate(
    words: Sequence[str], voice: Voice, rng: np.random.Generator
) -> tuple[Gains, Gains]:
    """The gains of the two sources over the whole utterance, pauses included."""
    seconds = voice.word_seconds * rng.uniform(0.92, 1.08, len(words))
    lengths = np.rint(seconds * _FRAMES_PER_SECOND).astype(int).tolist()
    pauses = rng.integers(*_PAUSE_FRAMES, len(words) + 1).tolist()
    frequencies_hz = _FREQUENCIES_HZ / (voice.formant_scale * rng.uniform(0.98, 1.02))

    voiced, unvoiced = np.zeros((2, sum(lengths) + sum(pauses), len(frequencies_hz)), np.float32)
    end = 0
    for word, pause, length in zip(words, pauses[:-1], lengths, strict=True):
        start, end = end + pause, end + pause + length
        voiced[start:end], unvoiced[start:end] = word_gains(word, length, frequencies_hz)
    return voiced, unvoiced


def _glottal_pulses(frames: int, voice: Voice, rng: np.random.Generator) -> Waveform:
    """A pulse train of about unit power, whose pitch drifts down and wavers."""
    time = np.arange(frames + 2) / _FRAMES_PER_SECOND
    offset, slope, waver_hz, phase = rng.uniform((-0.05, -0.25, 1, 0), (0.15, 0.05, 3, 1))
    octaves = offset + slope * time + 0.06 * np.sin(2 * np.pi * (waver_hz * time + phase))
    cycles = np.cumsum(voice.pitch_hz * 2**octaves) / _FRAMES_PER_SECOND
    instants = np.interp(np.arange(np.ceil(cycles[0]), cycles[-1]), cycles, time) * SAMPLE_RATE

    # A pulse that falls between two samples is shared by them, or the voice would sound rough.
    lateness, sample = np.modf(instants)
    pulses = np.zeros((frames + 1) * _HOP + 2, np.float32)
    pulses[sample.astype(int)] = 1 - lateness
    pulses[sample.astype(int) + 1] = lateness
    return pulses[:-2] * (SAMPLE_RATE / voice.pitch_hz) ** 0.5


def _white_noise(frames: int, rng: np.random.Generator) -> NDArray[np.complex64]:
    """Short-time spectra of noise of about unit power, drawn as such to save a transform."""
    parts = rng.random((frames, 2 * len(_FREQUENCIES_HZ)), np.float32)
    return ((parts - 0.5) * 6**0.5).view(np.complex64)


def _analyse(signal: Waveform) -> NDArray[np.complex64]:
    halves = signal.reshape(-1, _HOP)
    return np.fft.rfft(np.hstack([halves[:-1], halves[1:]]) * _WINDOW, norm="ortho")


def _overlap_add(spectra: NDArray[np.complexfloating]) -> Waveform:
    frames = np.fft.irfft(spectra, norm="ortho") * _WINDOW
    return (frames[:-1, _HOP:] + frames[1:, :_HOP]).ravel()
