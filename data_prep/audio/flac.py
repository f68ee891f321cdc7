"""FLAC files that can be stored as they are, since encoding costs more than decoding."""

from pathlib import Path

from .stored import SAMPLE_RATE

# RFC 9639, section 8: the marker, then metadata blocks of which the first is STREAMINFO.
_MARKER = b"fLaC"
_BLOCK_HEADER_BYTES = 4
_FORMAT = slice(18, 26)  # 20 bits of rate, 3 of channels − 1, 5 of bits − 1, 36 of samples
_STREAMINFO_END = 42
_LAST_BLOCK = 0x80
_ID3V1_BYTES = 128


def ready_flac(path: Path, samples: int) -> bytes | None:
    """The file without its tags, if it is 16 kHz mono 16-bit FLAC and states its true length."""
    with path.open("rb") as file:
        start = file.read(_STREAMINFO_END)
        wanted = SAMPLE_RATE << 44 | 15 << 36 | samples
        if not start.startswith(_MARKER) or int.from_bytes(start[_FORMAT]) != wanted:
            return None
        flac = start + file.read()
    return None if flac[-_ID3V1_BYTES:].startswith(b"TAG") else _without_tags(flac)


def _without_tags(flac: bytes) -> bytes:
    """Padding and cover art can outweigh a short clip, and tags can name its speaker."""
    position, is_last = len(_MARKER), False
    while not is_last:
        header = flac[position : position + _BLOCK_HEADER_BYTES]
        is_last = header[0] >= _LAST_BLOCK
        position += _BLOCK_HEADER_BYTES + int.from_bytes(header[1:])
    streaminfo = bytes([_LAST_BLOCK]) + flac[len(_MARKER) + 1 : _STREAMINFO_END]
    return _MARKER + streaminfo + flac[position:]
