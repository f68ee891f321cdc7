"""Clips to FLAC, on every core."""

import dataclasses
import hashlib
import json
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from ..errors import AudioError
from ..records import Clip, EncodedClip, Part, Skipped
from .conversion import Sound
from .cutting import cut
from .stored import encode_flac, ready_flac, to_pcm
from .workers import Workers

_CLIPS_PER_TASK = 16  # a short clip alone costs little more than handing it to a worker
_LEAST_FILES_FOR_PROCESSES = 200

Result = EncodedClip | Skipped


def workers_for(clips: Iterable[Clip]) -> Workers:
    """PyAV takes Python's lock for each frame, so threads that decode would only take turns."""
    files = sum(isinstance(clip.audio, Part) for clip in clips)
    return Workers(processes=files >= _LEAST_FILES_FOR_PROCESSES)


class Encoder:
    """A recording that several clips share is decoded once, however far apart they are listed.

    Its clips are encoded ahead of the others, and wait in `scratch` for their turn.
    """

    def __init__(self, scratch: Path, workers: Workers) -> None:
        self._scratch, self._workers = scratch, workers
        self._ahead: dict[Path, Result] = {}  # By the file in which its FLAC waits.

    def cut_shared_recordings(self, clips: Iterable[Clip]) -> Iterator[Result]:
        """Yields each of their clips once it is done."""
        by_recording = defaultdict[Path, dict[Path, Clip]](dict)
        for clip in clips:
            if isinstance(clip.audio, Part) and not clip.audio.is_whole:
                by_recording[clip.audio.path][self._waiting_file(clip)] = clip
        shared = (own for own in by_recording.values() if len(own) > 1)
        for file, result in self._workers.each(_cut_into_files, shared):
            self._ahead[file] = result
            yield result

    def is_ahead(self, clip: Clip) -> bool:
        return bool(self._ahead) and self._waiting_file(clip) in self._ahead

    def encode(self, clips: Sequence[Clip]) -> Generator[Result, None, None]:
        """Yields a result per clip, in order, and works only a few clips ahead of the caller."""
        others = [clip for clip in clips if not self.is_ahead(clip)]
        starts = range(0, len(others), _CLIPS_PER_TASK)
        results = self._workers.each(
            _encode_each, (others[i : i + _CLIPS_PER_TASK] for i in starts)
        )
        for clip in clips:
            yield self._collect(clip) if self.is_ahead(clip) else next(results)

    def _collect(self, clip: Clip) -> Result:
        result = self._ahead[file := self._waiting_file(clip)]
        if isinstance(result, EncodedClip):
            result = dataclasses.replace(result, flac=file.read_bytes())
            file.unlink()
        return result

    def _waiting_file(self, clip: Clip) -> Path:
        return self._scratch / f"{id(clip)}.flac"


def _cut_into_files(clips: dict[Path, Clip]) -> list[tuple[Path, Result]]:
    files, done = list(clips), []
    for index, sound in cut([x.audio for x in clips.values() if isinstance(x.audio, Part)]):
        result = _encoded(clips[files[index]], sound)
        if isinstance(result, EncodedClip):
            files[index].write_bytes(result.flac)
            result = dataclasses.replace(result, flac=b"")
        done.append((files[index], result))
    return done


def _encode_each(clips: Sequence[Clip]) -> list[Result]:
    return [_encoded(clip, _sound(clip)) for clip in clips]


def _sound(clip: Clip) -> Sound | AudioError:
    if not isinstance(clip.audio, Part):
        return Sound(clip.audio())
    ((_, sound),) = cut([clip.audio])
    return sound


def _encoded(clip: Clip, sound: Sound | AudioError) -> Result:
    if isinstance(sound, AudioError):
        return Skipped(clip.file, sound.reason)
    pcm, part, flac = to_pcm(sound.waveform), clip.audio, None
    if isinstance(part, Part) and part.is_whole and not sound.notes:
        flac = ready_flac(part.path, len(pcm))
    # The samples rather than the FLAC, whose bytes change with the encoder's version.
    digest = hashlib.sha256(json.dumps([clip.speaker, clip.text]).encode())
    digest.update(pcm.data)
    notes = clip.notes + sound.notes
    return EncodedClip(clip, len(pcm), flac or encode_flac(pcm), digest.digest(), notes)
