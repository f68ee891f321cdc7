"""Audio as it is stored: 16-bit mono FLAC at 16 kHz. `decoder` reads the users' own files."""

import io

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000
FULL_SCALE = 2**15

Waveform = NDArray[np.float32]  # mono, at SAMPLE_RATE, with full scale at ±1


def to_pcm(waveform: Waveform) -> NDArray[np.int16]:
    """Rounds to 16 bits. 16-bit sources come through unchanged; overshoot is clipped."""
    scaled = waveform * FULL_SCALE
    np.rint(scaled, out=scaled).clip(-FULL_SCALE, FULL_SCALE - 1, out=scaled)
    return scaled.astype(np.int16)


def encode_flac(pcm: NDArray[np.int16]) -> bytes:
    import soundfile  # Here, since many modules need only the names above.

    buffer = io.BytesIO()
    soundfile.write(buffer, pcm, SAMPLE_RATE, format="FLAC")
    return buffer.getvalue()


def decode_flac(flac: bytes) -> Waveform:
    import soundfile

    return soundfile.read(io.BytesIO(flac), dtype="float32")[0]
