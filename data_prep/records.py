"""What passes from a reader to the encoder, and from the encoder to the store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from .audio import Waveform


@dataclass(frozen=True, slots=True)
class Clip:
    """A recording as its publisher describes it, with the audio still unread."""

    file: str  # names the clip in the report; relative to the source
    speaker: str
    text: str  # not yet normalised
    load: Callable[[], Waveform]  # called on any thread; raises AudioError for a bad clip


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


@dataclass(frozen=True, slots=True)
class EncodedClip:
    """A clip that is ready to store."""

    speaker: str
    text: str  # normalised
    samples: int
    flac: bytes
    digest: bytes  # of the speaker, the text and the samples
