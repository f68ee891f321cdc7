"""What passes from a reader to the encoder, and from the encoder to the store."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .audio.stored import Waveform

Progress = Callable[[int, int], None]  # done, total
TransferProgress = Callable[[str, int, int], None]  # label, bytes done, bytes in all
Facts = tuple[tuple[str, str], ...]  # name, value

_HALF_A_CHARACTER = re.compile("[\ud800-\udbff]")  # JSON can hold one.
_LATEST = 1e12


@dataclass(frozen=True, slots=True)
class Part:
    """Some of a recording. By default, all of it.

    Attributes:
      start, end: In the file's seconds or, if `in_samples`, its samples. None is its end.
      channels: Those to mix, counted from 0. Empty is all.
      speed, gain: Of a perturbed copy.
    """

    path: Path
    start: float = 0
    end: float | None = None
    channels: tuple[int, ...] = ()
    in_samples: bool = False
    speed: float = 1
    gain: float = 1

    @property
    def is_whole(self) -> bool:
        return self == Part(self.path)

    def between(self, start: float, end: float | None) -> Self:
        """A part of this part, by the seconds at which it is heard."""
        stop = self.end if end is None else self.start + end * self.speed
        if stop is not None and self.end is not None:
            stop = min(stop, self.end)
        return dataclasses.replace(self, start=self.start + start * self.speed, end=stop)

    def perturbed(self, speed: float = 1, gain: float = 1) -> Self:
        return dataclasses.replace(self, speed=self.speed * speed, gain=self.gain * gain)


@dataclass(frozen=True, slots=True)
class Clip:
    """An utterance as its publisher describes it, with the audio still unread.

    Attributes:
      file: Names the clip in the report; relative to the source.
      speaker: None where the source has no speakers.
      audio: A function is called on any thread.
      id: The source's own name for it, if it has one.
      facts: What the source says of its speaker.
      notes: What the reader had to do to its audio.
      transcript: What `text` was, once the text rules have changed that.
    """

    file: str
    speaker: str | None
    text: str
    audio: Part | Callable[[], Waveform]
    id: str = ""
    facts: Facts = ()
    notes: tuple[str, ...] = ()
    transcript: str = ""

    @property
    def fault(self) -> str | None:
        """Why it cannot be used, whichever reader made it."""
        if self.speaker is not None and not self.speaker.strip():
            return "speaker is empty"
        if not self.file:
            return "audio is empty"
        if _HALF_A_CHARACTER.search(f"{self.file}{self.speaker}{self.id}{self.text}"):
            return "it holds half of a Unicode character"
        if not isinstance(part := self.audio, Part):
            return None
        end = math.inf if part.end is None else part.end
        if not 0 <= part.start < end or max(part.start, part.end or 0) > _LATEST:
            return f"nothing lies between {part.start:g} and {end:g}"
        if min(part.channels, default=0) < 0:
            return "channel is negative"
        if not (0.1 <= part.speed <= 10 and 0 < abs(part.gain) < math.inf):
            return f"a speed of {part.speed:g} with a gain of {part.gain:g} is out of range"
        return None


@dataclass(frozen=True, slots=True)
class Skipped:
    """A clip that was left out, and why."""

    file: str
    reason: str


@dataclass(frozen=True)
class Listing:
    """What a reader found, in an order that does not depend on the file system.

    Attributes:
      same_people: Pairs of speakers whom the source shows to be one person.
      may_lack_text: A training clip with an empty text has no transcript, and is kept.
    """

    splits: Mapping[str, Sequence[Clip]]
    language: str
    skipped: Sequence[Skipped] = ()
    same_people: Sequence[tuple[str, str]] = ()
    may_lack_text: bool = False

    @classmethod
    def of(cls, found: Mapping[str, Sequence[Clip | Skipped]], language: str, **more: Any) -> Self:
        splits = {name: [x for x in own if isinstance(x, Clip)] for name, own in found.items()}
        skipped = [x for own in found.values() for x in own if isinstance(x, Skipped)]
        return cls(splits, language, skipped, **more)


@dataclass(frozen=True, slots=True)
class EncodedClip:
    """Ready to store. `digest` is of its speaker, text and samples; `recording`, of the last."""

    clip: Clip
    samples: int
    flac: bytes
    digest: bytes
    recording: int
    notes: tuple[str, ...] = ()
