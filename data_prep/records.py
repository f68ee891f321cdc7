"""What passes from a reader to the encoder, and from the encoder to the store."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .audio import Waveform, read_audio

Progress = Callable[[int, int], None]  # done, total
TransferProgress = Callable[[str, int, int], None]  # label, bytes done, bytes in all


@dataclass(frozen=True, slots=True)
class Clip:
    """A recording as its publisher describes it, with the audio still unread."""

    file: str  # names the clip in the report; relative to the source
    speaker: str
    text: str  # not yet normalised
    load: Callable[[], Waveform]  # called on any thread; raises AudioError for a bad clip
    path: Path | None = None  # if the clip is a whole file

    @classmethod
    def of_file(cls, file: str, speaker: str, text: str, path: Path) -> Self:
        return cls(file, speaker, text, functools.partial(read_audio, path), path)


@dataclass(frozen=True, slots=True)
class Skipped:
    """A clip that was left out, and why."""

    file: str
    reason: str


@dataclass(frozen=True)
class Listing:
    """What a reader found, in an order that does not depend on the file system."""

    splits: Mapping[str, Sequence[Clip]]
    language: str
    synthetic: bool = False
    skipped: Sequence[Skipped] = ()
    alphabet: str | None = None  # as the user typed it, in place of the language's own


@dataclass(frozen=True, slots=True)
class EncodedClip:
    """A clip that is ready to store."""

    speaker: str
    text: str  # normalised
    samples: int
    flac: bytes
    digest: bytes  # of the speaker, the text and the samples
