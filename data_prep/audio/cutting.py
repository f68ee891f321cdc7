"""Cuts any number of parts from a recording, in one pass that holds little more than a part."""

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import AudioError
from ..records import Part
from .stored import FULL_SCALE, SAMPLE_RATE, Block, Waveform

if TYPE_CHECKING:
    from .decoder import Recording

_MOST_OVERSHOOT_SECONDS = 0.5  # annotations round their times up
_LEAST_SECONDS = 0.01
# Below this peak, fewer than six of the 16 bits would be in use.
_LEAST_PEAK = 2**-9
_RAISED_PEAK = 0.25


class Sound(NamedTuple):
    """`notes` tell the user of each step that did more than convert."""

    waveform: Waveform
    notes: tuple[str, ...] = ()


def sound_of(part: Part) -> Sound | AudioError:
    ((_, sound),) = cut([part])
    return sound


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
        sound = _converted(samples, self._recording.rate * part.speed, part.gain)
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
            is_there = last is not None and self._reached >= last
            if is_there or (block := next(self._unread, None)) is None:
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


def _converted(samples: Block, rate: float, gain: float) -> Sound:
    """From any rate, level and channels to a waveform that 16 bits can hold."""
    waveform, notes = samples[0], []
    if len(samples) > 1:
        waveform, powers = samples.mean(axis=0), [_power(channel) for channel in samples]
        if_unrelated = sum(powers) / len(powers) ** 2
        if _power(waveform) < if_unrelated / 2:
            waveform = samples[np.argmax(powers)]
            notes.append("its channels cancel, so the loudest was taken")

    if rate != SAMPLE_RATE:
        import soxr

        power, waveform = _power(waveform), soxr.resample(waveform, rate, SAMPLE_RATE)
        if waveform.size and _power(waveform) < power / 4:
            notes.append("most of its sound lay above 8 kHz, and is lost")

    waveform = waveform if gain == 1 else gain * waveform
    peak = float(max(waveform.max(initial=0), -waveform.min(initial=0)))
    if peak == 0:
        notes.append("it is silent")
    elif peak > 1:
        waveform = waveform / peak
        notes.append("it passed full scale, and was turned down")
    elif peak < _LEAST_PEAK and np.any(waveform * FULL_SCALE % 1):
        waveform = (waveform.astype(float) * (_RAISED_PEAK / peak)).astype(np.float32)
        notes.append("it was too quiet for 16 bits, and was turned up")
    return Sound(waveform, tuple(notes))


def _power(waveform: Waveform) -> float:
    return float(np.einsum("i,i", waveform, waveform)) / len(waveform)  # BLAS would start threads.
