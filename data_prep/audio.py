"""Audio in: any file to 16 kHz mono. Audio stored: 16-bit FLAC."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from .errors import AudioError

SAMPLE_RATE = 16000

Waveform = NDArray[np.float32]  # mono, at SAMPLE_RATE, with full scale at ±1

_FULL_SCALE = 2**15
_MAX_OVERSHOOT_SECONDS = 0.5  # annotations round their times up
# An MP3 frame borrows bits from those before it, so the first ones after a seek come out silent.
_MP3_LEAD_IN_SECONDS = 1
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's SF_COUNT_MAX


def read_audio(path: str | Path) -> Waveform:
    """Decodes a WAV, FLAC, MP3 or Ogg file, averages its channels and resamples it to 16 kHz."""
    path = Path(path)
    with _opened(path) as file:
        return _to_waveform(path, _read(file, file.frames), file.samplerate)


def read_segment(path: Path, start: float, end: float | None) -> Waveform:
    """`read_audio` between two times in seconds. It seeks, and so decodes only that part."""
    with _opened(path) as file:
        length = file.frames / file.samplerate
        end = length if end is None else end
        if not 0 <= start < min(end, length) or end > length + _MAX_OVERSHOOT_SECONDS:
            raise AudioError(path, f"no segment from {start:g} to {end:g} s in {length:.2f} s")
        first, last = round(start * file.samplerate), round(end * file.samplerate)
        lead_in = min(first, _MP3_LEAD_IN_SECONDS * file.samplerate) if file.format == "MP3" else 0
        file.seek(first - lead_in)
        return _to_waveform(path, _read(file, lead_in + last - first)[lead_in:], file.samplerate)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        if not path.is_file():
            raise AudioError(path, "no such file")
        if not path.stat().st_size:  # libsndfile would call an empty MP3 missing
            raise AudioError(path, "not readable as audio (the file is empty)")
        with soundfile.SoundFile(path) as file:
            if file.frames == _UNKNOWN_LENGTH:
                raise AudioError(path, "its header does not state its length")
            yield file
    except OSError as error:
        raise AudioError(path, f"not readable ({error.strerror})") from error
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"not readable as audio ({error.error_string})") from error
    except TypeError as error:  # soundfile wants to be told the rate of a file named *.raw
        raise AudioError(path, "raw audio does not state its sample rate") from error


def _read(file: soundfile.SoundFile, frames: int) -> NDArray[np.float32]:
    return file.read(frames, dtype="float32", always_2d=True)


def _to_waveform(path: Path, channels: NDArray[np.float32], rate: int) -> Waveform:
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
