"""Cuts any number of parts from a recording, in one pass that holds little more than a part."""

import collections
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import AudioError
from ..records import Part
from .conversion import Block, Sound, converted
from .stored import Waveform

if TYPE_CHECKING:
    from .decoder import Recording

log = logging.getLogger(__name__)

_MOST_OVERSHOOT_SECONDS = 0.5  # annotations round their times up
_LEAST_SECONDS = 0.01


def read_audio(path: str | Path) -> Waveform:
    """A whole file at 16 kHz in mono, as `prepare` would read it."""
    ((_, sound),) = cut([Part(Path(path))])
    if isinstance(sound, AudioError):
        raise sound
    for note in sound.notes:
        log.warning("%s: %s.", path, note)
    return sound.waveform


def cut(parts: Sequence[Part]) -> Iterator[tuple[int, Sound | AudioError]]:
    """Each part's index and its sound, in the order of their starts. All are of one file."""
    from .decoder import opened  # Here, since synthetic speech needs no PyAV.

    waiting = dict(enumerate(parts))
    try:
        with opened(parts[0].path) as recording:
            tape = _Tape(recording)
            for index in sorted(waiting, key=lambda i: tape.span(parts[i])[0]):
                sound = tape.sound(parts[index])
                del waiting[index]
                yield index, sound
    except AudioError as error:
        for index in waiting:
            yield index, error


class _Tape:
    """Winds only forwards. To seek would be inexact in most formats, and rest on their headers."""

    def __init__(self, recording: "Recording") -> None:
        self._recording, self._unread = recording, recording.blocks()
        self._held: collections.deque[tuple[int, Block]] = collections.deque()
        self._reached = 0

    def span(self, part: Part) -> tuple[int, int | None]:
        scale = 1 if part.in_samples else self._recording.rate
        return round(part.start * scale), None if part.end is None else round(part.end * scale)

    def sound(self, part: Part) -> Sound | AudioError:
        """It raises an error that spoils the rest of the file, and returns one of this part."""
        first, last = self.span(part)
        self._wind(first, last)
        last = self._reached if last is None else last
        if fault := self._fault(part, first, last):
            return AudioError(part.path, fault)
        pieces = [block[:, max(first - at, 0) : max(last - at, 0)] for at, block in self._held]
        samples = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        samples = samples[list(part.channels)] if part.channels else samples
        if not np.isfinite(samples).all():
            return AudioError(part.path, "samples that are NaN or infinite")
        sound = converted(samples, self._recording.rate * part.speed, part.gain)
        if not sound.waveform.size:
            return AudioError(part.path, "no samples")
        notes = sorted(self._recording.notes)
        if last - self._reached > _MOST_OVERSHOOT_SECONDS / 10 * self._recording.rate:
            notes.append("the recording ends before this part does")
        return sound._replace(notes=(*notes, *sound.notes))

    def _wind(self, first: int, last: int | None) -> None:
        while True:
            while self._held and self._held[0][0] + self._held[0][1].shape[1] <= first:
                self._held.popleft()
            if last is not None and self._reached >= last:
                return
            if (block := next(self._unread, None)) is None:
                return
            self._held.append((self._reached, block))
            self._reached += block.shape[1]

    def _fault(self, part: Part, first: int, last: int) -> str | None:
        rate, channels = self._recording.rate, self._recording.channels
        if (channel := max(part.channels, default=0)) >= channels:
            return (
                f"no channel {channel} among its {channels}, which count from 0 (see --whole-files)"
            )
        if first >= self._reached or last > self._reached + _MOST_OVERSHOOT_SECONDS * rate:
            length = self._reached / rate
            return f"no segment from {first / rate:g} to {last / rate:g} s in {length:.2f} s"
        if part.in_samples and last - first < _LEAST_SECONDS * rate:
            return f"only {last - first} samples; for seconds, name the columns start and end"
        return "no samples" if first >= last else None
