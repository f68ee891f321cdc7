"""Audio in: any file to 16 kHz mono. Audio stored: 16-bit FLAC."""

import io
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from .errors import AudioError

SAMPLE_RATE = 16000

Waveform = NDArray[np.float32]  # mono, at SAMPLE_RATE, with full scale at ±1

_FULL_SCALE = 2**15


def read_audio(path: str | Path) -> Waveform:
    """Decodes a WAV, FLAC, MP3 or Ogg file, averages its channels and resamples it to 16 kHz."""
    path = Path(path)
    if not path.is_file():
        raise AudioError(path, "no such file")
    try:
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"not readable as audio ({error.error_string})") from error
    except TypeError as error:  # soundfile wants to be told the rate of a file named *.raw
        raise AudioError(path, "raw audio does not state its sample rate") from error
    waveform = channels.mean(axis=1)
    if rate != SAMPLE_RATE:
        waveform = soxr.resample(waveform, rate, SAMPLE_RATE)
    if not waveform.size:
        raise AudioError(path, "no samples")
    if not np.isfinite(waveform).all():
        raise AudioError(path, "samples that are NaN or infinite")
    return waveform


def to_pcm(waveform: Waveform) -> NDArray[np.int16]:
    """Rounds to 16 bits. 16-bit sources come through unchanged; overshoot is clipped."""
    return np.rint(waveform * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16)


def encode_flac(pcm: NDArray[np.int16]) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, pcm, SAMPLE_RATE, format="FLAC")
    return buffer.getvalue()


def decode_flac(flac: bytes) -> Waveform:
    return soundfile.read(io.BytesIO(flac), dtype="float32")[0]
