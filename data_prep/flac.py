"""FLAC files that can be stored as they are, since encoding costs more than decoding."""

from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from .audio import SAMPLE_RATE

# RFC 9639, section 8: the marker, then metadata blocks of which the first is STREAMINFO.
_MARKER = b"fLaC"
_BLOCK_HEADER_BYTES = 4
_STREAMINFO_END = 42
_LAST_BLOCK = 0x80


def verified_flac(path: Path) -> tuple[NDArray[np.int16], bytes] | None:
    """The samples and bytes of a 16 kHz mono 16-bit FLAC that decodes in full, or else None."""
    if path.suffix.lower() != ".flac":
        return None
    try:
        with soundfile.SoundFile(path) as file:
            if (file.samplerate, file.channels, file.subtype) != (SAMPLE_RATE, 1, "PCM_16"):
                return None
            pcm = file.read(dtype="int16")
            is_whole = 0 < len(pcm) == file.frames
        flac = path.read_bytes()
    except (soundfile.LibsndfileError, OSError, ValueError):
        return None  # `read_audio` will give the reason
    return (pcm, _without_tags(flac)) if is_whole and flac.startswith(_MARKER) else None


def _without_tags(flac: bytes) -> bytes:
    """Padding and cover art can outweigh a short clip, and tags can name its speaker."""
    position, is_last = len(_MARKER), False
    while not is_last:
        header = flac[position : position + _BLOCK_HEADER_BYTES]
        is_last = header[0] >= _LAST_BLOCK
        position += _BLOCK_HEADER_BYTES + int.from_bytes(header[1:])
    streaminfo = bytes([_LAST_BLOCK]) + flac[len(_MARKER) + 1 : _STREAMINFO_END]
    return _MARKER + streaminfo + flac[position:]
