"""Clips to FLAC, on every core."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import multiprocessing
import os
import signal
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..errors import AudioError
from ..records import Clip, EncodedClip, Part, Progress, Skipped
from .cutting import Sound, cut, sound_of
from .stored import encode_flac, ready_flac, recording_digest, to_pcm

_CLIPS_PER_TASK = 16  # a short clip alone costs little more than handing it to a worker
_TASKS_PER_WORKER = 2
_LEAST_FILES_FOR_PROCESSES = 200

T = TypeVar("T")
Result = EncodedClip | Skipped
Encode = Callable[[Sequence[Clip]], Iterator[Result]]


@contextlib.contextmanager
def encoder(clips: Sequence[Clip], folder: Path, progress: Progress) -> Iterator[Encode]:
    """A function that encodes some of `clips`, in order, and only a few ahead of its caller.

    A recording that several clips share is decoded once, however far apart they are listed. Its
    clips are encoded first, and wait under `folder` for their turn.
    """
    done, waiting = itertools.count(1), dict[int, Result]()
    with tempfile.TemporaryDirectory(dir=folder) as scratch, _workers(clips) as pool:
        cut_into_files = functools.partial(_cut_into_files, scratch)
        for key, result in _in_order(pool, cut_into_files, _shared_recordings(clips)):
            waiting[key] = result
            progress(next(done), len(clips))

        def encode(some: Sequence[Clip]) -> Iterator[Result]:
            others = [clip for clip in some if id(clip) not in waiting]
            starts = range(0, len(others), _CLIPS_PER_TASK)
            fresh = _in_order(pool, _encode_each, (others[i : i + _CLIPS_PER_TASK] for i in starts))
            for key in map(id, some):
                if key in waiting:
                    yield _collected(waiting[key], Path(scratch, f"{key}.flac"))
                else:
                    yield next(fresh)
                    progress(next(done), len(clips))

        yield encode


def _shared_recordings(clips: Iterable[Clip]) -> Iterator[dict[int, Clip]]:
    """The clips of each, by their identities, which the copies that a process gets would lose."""
    by_recording = defaultdict[Path, dict[int, Clip]](dict)
    for clip in clips:
        if isinstance(clip.audio, Part) and not clip.audio.is_whole:
            by_recording[clip.audio.path][id(clip)] = clip
    return (own for own in by_recording.values() if len(own) > 1)


def _cut_into_files(scratch: str, clips: dict[int, Clip]) -> list[tuple[int, Result]]:
    keys, done = list(clips), []
    for index, sound in cut([x.audio for x in clips.values() if isinstance(x.audio, Part)]):
        result = _encoded(clips[key := keys[index]], sound)
        if isinstance(result, EncodedClip):
            Path(scratch, f"{key}.flac").write_bytes(result.flac)
            result = dataclasses.replace(result, flac=b"")
        done.append((key, result))
    return done


def _collected(result: Result, file: Path) -> Result:
    if isinstance(result, EncodedClip):
        result = dataclasses.replace(result, flac=file.read_bytes())
        file.unlink()
    return result


def _encode_each(clips: Sequence[Clip]) -> list[Result]:
    return [
        _encoded(x, sound_of(x.audio) if isinstance(x.audio, Part) else Sound(x.audio()))
        for x in clips
    ]


def _encoded(clip: Clip, sound: Sound | AudioError) -> Result:
    if isinstance(sound, AudioError):
        return Skipped(clip.file, sound.reason)
    pcm, part, flac = to_pcm(sound.waveform), clip.audio, None
    if isinstance(part, Part) and part.is_whole and not sound.notes:
        flac = ready_flac(part.path, len(pcm))
    flac = flac or encode_flac(pcm)
    # The samples rather than the FLAC, whose bytes change with the encoder's version.
    digest = hashlib.sha256(json.dumps([clip.speaker, clip.text]).encode())
    digest.update(pcm.data)
    recording, notes = recording_digest(flac, len(pcm)), clip.notes + sound.notes
    return EncodedClip(clip, len(pcm), flac, digest.digest(), recording, notes)


@contextlib.contextmanager
def _workers(clips: Iterable[Clip]) -> Iterator[Executor]:
    """PyAV takes Python's lock for each frame, so threads that decode would only take turns."""
    pool: Executor
    if sum(isinstance(clip.audio, Part) for clip in clips) >= _LEAST_FILES_FOR_PROCESSES:
        # A process that started afresh would spend seconds on importing JAX.
        fork = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(_usable_cores(), fork, _follow_parent)
        pool.submit(int).result()  # They fork now, before any shard is open.
    else:
        pool = ThreadPoolExecutor(_usable_cores())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _in_order(pool: Executor, work: Callable[..., list[T]], tasks: Iterable[Any]) -> Iterator[T]:
    """Executor.map would submit all at once, and hold all the audio if the disk is slow."""
    pending, most = deque[Future[list[T]]](), _usable_cores() * _TASKS_PER_WORKER
    for task in tasks:
        pending.append(pool.submit(work, task))
        if len(pending) > most:
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()


def _follow_parent() -> None:
    """The parent handles Ctrl-C. If it is killed, nobody would tell a worker to end."""

    def end_with_it() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_it, daemon=True).start()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Linux, where a job may own few of the machine's cores
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
