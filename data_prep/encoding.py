"""Clips to normalised text and FLAC, on every core."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from .audio import encode_flac, to_pcm
from .errors import AudioError
from .flac import verified_flac
from .records import Clip, EncodedClip, Skipped
from .text import spell

_CLIPS_PER_TASK = 16  # a short clip alone costs little more than handing it to a thread
_TASKS_PER_THREAD = 2


def encode_clips(
    clips: Sequence[Clip], alphabet: str
) -> Generator[EncodedClip | Skipped, None, None]:
    """Yields a result per clip, in order, and works only a few clips ahead of the caller."""

    def encode_from(start: int) -> list[EncodedClip | Skipped]:
        return [_encode(clip, alphabet) for clip in clips[start : start + _CLIPS_PER_TASK]]

    threads = _usable_cores()
    # Executor.map would submit everything at once, and hold all the audio if the disk is slow.
    pending: deque[Future[list[EncodedClip | Skipped]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(clips), _CLIPS_PER_TASK):
            pending.append(pool.submit(encode_from, start))
            if len(pending) > threads * _TASKS_PER_THREAD:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _encode(clip: Clip, alphabet: str) -> EncodedClip | Skipped:
    text = spell(clip.text, alphabet)
    if not text:
        return Skipped(clip.file, "no words in the transcript")
    try:
        pcm, flac = _pcm_and_flac(clip)
    except AudioError as error:
        return Skipped(clip.file, error.reason)
    # The samples rather than the FLAC, whose bytes change with the encoder's version.
    digest = hashlib.sha256(json.dumps([clip.speaker, text]).encode() + pcm.tobytes()).digest()
    return EncodedClip(clip.speaker, text, len(pcm), flac, digest)


def _pcm_and_flac(clip: Clip) -> tuple[NDArray[np.int16], bytes]:
    if clip.path and (verified := verified_flac(clip.path)):
        return verified
    pcm = to_pcm(clip.load())
    return pcm, encode_flac(pcm)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Linux, where a job may own few of the machine's cores
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
