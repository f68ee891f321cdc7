"""Users' recordings as blocks of samples. PyAV decodes them all, from the start to the end."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from ..errors import AudioError
from .stored import Block

_BLOCK_SAMPLES = 2**18
_MOST_PADDING_SECONDS = 0.1
# FFmpeg also opens playlists, which would lead it to other files and to the network.
_OPTIONS = {
    "protocol_whitelist": "file,subfile",
    "format_whitelist": "wav,flac,mp3,ogg,mov,matroska,nistsphere,"
    "aac,aiff,amr,asf,au,caf,ircam,voc,w64,wv",
    # We go by the first frame. FFmpeg's own look at the stream costs more than decoding a clip.
    "probesize": "32",
}
# Before version 19, PyAV must be told to bear tags that are not UTF-8.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)


class Recording:
    """`blocks` can be read once.

    Attributes:
      notes: What was wrong with the file, as far as it has been read.
    """

    def __init__(self, path: Path, container: av.container.InputContainer) -> None:
        if not container.streams.audio:
            raise AudioError(path, "not readable as audio (it has no sound)")
        self.path, self._container = path, container
        self._stream = container.streams.audio[0]
        self.notes: set[str] = set()
        if len(container.streams.audio) > 1:
            self.notes.add("it has several sound tracks, and the first was taken")
        self.codec = self._stream.codec_context.codec.canonical_name
        if self.codec == "flac":
            self._stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self._frames = self._decoded()
        self._first = next(self._frames, None)
        if self._first is None:
            raise AudioError(path, "no samples")
        # The decoder's, since a header can state another, as Opus's and HE-AAC's do.
        self.rate: int = self._first.sample_rate
        self.channels: int = self._first.layout.nb_channels

    def blocks(self) -> Iterator[Block]:
        queue, frame, kind = av.AudioFifo(), self._first, self._container.format.name
        is_numbered = kind == "flac" and frame is not None and frame.pts is not None
        while frame is not None:
            if is_numbered and frame.pts is None:  # All that follows would come too early.
                raise AudioError(self.path, "not readable as audio (frames of it are damaged)")
            frame.pts = None  # The queue would refuse a gap in them.
            try:
                queue.write(frame)
            except ValueError as error:
                raise AudioError(self.path, "its rate or channels change midway") from error
            frame = next(self._frames, None)
            if frame is None and kind in ("flac", "ogg"):  # Others only guess at their length.
                stated = (self._stream.duration or 0) * (self._stream.time_base or 0)
                if stated > queue.samples_written / self.rate + _MOST_PADDING_SECONDS:
                    self.notes.add("it is shorter than its header says, and may be damaged")
            if (frame is None or queue.samples >= _BLOCK_SAMPLES) and (block := queue.read()):
                yield _as_floats(block)

    def _decoded(self) -> Iterator[av.AudioFrame]:
        with _explained(self.path):
            for packet in self._container.demux(self._stream):
                try:
                    yield from self._stream.decode(packet)
                except av.InvalidDataError:
                    if self.codec != "mp3":  # Tags may stand anywhere among its frames.
                        raise
                    self.notes.add("bytes that are not MP3 frames were left out")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Recording]:
    with _explained(path):
        if not path.is_file():
            raise AudioError(path, "no such file")
        if not path.stat().st_size:
            raise AudioError(path, "not readable as audio (the file is empty)")
        with path.open("rb") as file:
            offset = file.seek(_start_of_wav(file))
            start = file.read(12)
            is_longer = start[::8] == b"RW" and _goes_past_its_header(file)  # RIFF, size, WAVE
        if start.startswith(b"RIFX"):  # FFmpeg would read it as little-endian noise.
            raise AudioError(path, "a big-endian WAV, which has to be converted")
        options = _OPTIONS | {"ignore_length": str(int(is_longer))}
        view = f"subfile,,start,{offset},end,0,,:" if offset else ""
        container = av.open(f"{view}file:{path}", options=options, **_ANY_TAGS)
    with container:
        recording = Recording(path, container)
        if is_longer:
            recording.notes.add("it is longer than its header says, and all of it was taken")
        yield recording


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise AudioError(path, f"not readable as audio ({error.strerror})") from error


def _start_of_wav(file: BinaryIO) -> int:
    """Past any ID3 tags. FFmpeg skips those itself before an MP3 or a FLAC, but not a WAV."""
    offset = 0
    while len(header := file.read(10)) == 10 and header.startswith(b"ID3"):
        size = sum(byte << shift for byte, shift in zip(header[6:], (21, 14, 7, 0), strict=True))
        has_footer = bool(header[5] & 0x10)
        offset = file.seek(size + 10 * has_footer, os.SEEK_CUR)
    return offset if header.startswith(b"RIF") else 0


def _goes_past_its_header(wav: BinaryIO) -> bool:
    """A recorder that is cut off leaves samples past the stated end. Others have tags there."""
    name = b""
    while name != b"data" and len(header := wav.read(8)) == 8:
        name, size = struct.unpack("<4sI", header)
        wav.seek(size, os.SEEK_CUR)
    after = wav.read(9).removeprefix(b"\0")[:8]  # An odd chunk is padded.
    if len(after) < 8 or after.startswith((b"ID3", b"TAG")):
        return False
    name, size = struct.unpack("<4sI", after)
    return not (name.strip(b" _").isalnum() and size <= wav.seek(0, os.SEEK_END))


def _as_floats(frame: av.AudioFrame) -> Block:
    samples = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(-1, frame.layout.nb_channels).T
    floats = samples.astype(np.float32, copy=False)
    if samples.dtype.kind == "f":
        return floats
    floats /= 2 ** (8 * samples.itemsize - 1)
    return floats - 1 if samples.dtype.kind == "u" else floats
