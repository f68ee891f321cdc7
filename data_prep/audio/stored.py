"""Audio as it is stored: 16-bit mono FLAC at 16 kHz. `decoder` reads the users' own files."""

import hashlib
import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000
FULL_SCALE = 2**15
SILENCE = 0  # Its digest, since it is the same in everybody's recordings.

Waveform = NDArray[np.float32]  # mono, at SAMPLE_RATE, with full scale at ±1
Block = NDArray[np.float32]  # the same scale, but [channels, samples] at any rate

# RFC 9639, section 8: the marker, then metadata blocks of which the first is STREAMINFO.
_MARKER = b"fLaC"
_BLOCK_HEADER_BYTES = 4
_FORMAT = slice(18, 26)  # 20 bits of rate, 3 of channels − 1, 5 of bits − 1, 36 of samples
_MD5 = slice(26, 42)
_STREAMINFO_END = 42
_LAST_BLOCK = 0x80
_ID3V1_BYTES = 128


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


def recording_digest(flac: bytes, samples: int) -> int:
    """64 bits of the MD5 of its samples. FLAC's header has it, unless the encoder left zeros."""
    may_be_silent = len(flac) < 512 + samples / 50
    if may_be_silent and not decode_flac(flac).any():
        return SILENCE
    if not any(md5 := flac[_MD5]):
        md5 = hashlib.md5(to_pcm(decode_flac(flac)).tobytes(), usedforsecurity=False).digest()
    return int.from_bytes(md5[:8], "little")


def ready_flac(path: Path, samples: int) -> bytes | None:
    """The file without its tags, if it is in this format already and states its true length.

    Encoding costs more than decoding.
    """
    with path.open("rb") as file:
        start = file.read(_STREAMINFO_END)
        wanted = SAMPLE_RATE << 44 | 15 << 36 | samples
        if not start.startswith(_MARKER) or int.from_bytes(start[_FORMAT]) != wanted:
            return None
        flac = start + file.read()
    if flac[-_ID3V1_BYTES:].startswith(b"TAG"):
        return None
    # Padding and cover art can outweigh a short clip, and tags can name its speaker.
    position, is_last = len(_MARKER), False
    while not is_last:
        header = flac[position : position + _BLOCK_HEADER_BYTES]
        is_last = header[0] >= _LAST_BLOCK
        position += _BLOCK_HEADER_BYTES + int.from_bytes(header[1:])
    streaminfo = bytes([_LAST_BLOCK]) + flac[len(_MARKER) + 1 : _STREAMINFO_END]
    return _MARKER + streaminfo + flac[position:]
