"""Tells a recording by its samples, whatever a corpus calls it or its speaker."""

import contextlib
import hashlib
import io
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fl_jax.caches import cache_folder
from fl_jax.data.corpus import load_corpus, read_report
from fl_jax.data.utterances import Utterances

log = logging.getLogger(__name__)


class Recordings(NamedTuple):
    """Those of some splits of a corpus.

    Attributes:
      corpus: Its fingerprint.
      speaker_index, digests: For each recording, its place in `speakers` and a hash of its samples.
    """

    corpus: str
    speakers: list[str]
    speaker_index: np.ndarray
    digests: np.ndarray

    @classmethod
    def of_nobody(cls, corpus: str, speakers: list[str]) -> "Recordings":
        """For synthetic speech, of which only the names matter."""
        return cls(corpus, speakers, np.zeros(0, np.int32), np.zeros(0, np.uint64))


def recordings_in(folder: Path, splits: Sequence[str]) -> Recordings:
    """In the order of `Utterances.open`."""
    report, utterances = read_report(folder), Utterances.open(folder, splits)
    corpus, owners = report["fingerprint"], utterances.speaker_index
    if report["synthetic"]:
        return Recordings.of_nobody(corpus, utterances.speakers)
    digests = [_digests(folder, corpus, split) for split in dict.fromkeys(splits)]
    return Recordings(corpus, utterances.speakers, owners, np.concatenate(digests))


def same_speakers(folder: Path, splits: Sequence[str], other: Recordings) -> set[tuple[str, str]]:
    """Each (name here, name in `other`) of speakers who have a recording in common."""
    if not len(other.digests) or other.corpus == read_report(folder)["fingerprint"]:
        return set()
    own, utterances = recordings_in(folder, splits), Utterances.open(folder, splits)
    order = np.argsort(other.digests)
    starts, ends = (other.digests[order].searchsorted(own.digests, x) for x in ("left", "right"))
    pairs: set[tuple[str, str]] = set()
    for index in np.flatnonzero(ends > starts).tolist():
        theirs = np.unique(other.speaker_index[order[starts[index] : ends[index]]])
        found = {(own.speakers[own.speaker_index[index]], other.speakers[i]) for i in theirs}
        # Silence is the same in everybody's recordings.
        if not found <= pairs and utterances.audio(index).any():
            pairs |= found
    return pairs


def _digests(folder: Path, fingerprint: str, split: str) -> np.ndarray:
    """Kept in the cache, since they take a pass over all the audio."""
    name = f"recordings-v1-{hashlib.sha256(f'{fingerprint}/{split}'.encode()).hexdigest()[:32]}.npz"
    # A file that is cut short or damaged fails the archive's own checksum.
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return np.load(io.BytesIO((cache_folder() / name).read_bytes()))["digests"]
    log.info("Noting which recordings the split %s holds, once.", split)
    utterances = load_corpus(folder, split)
    hashes = b"".join(utterances.audio_hash(index)[:8] for index in range(len(utterances)))
    digests = np.frombuffer(hashes, "<u8")
    with contextlib.suppress(OSError):  # With no writable home, a run only starts more slowly.
        np.savez(cache_folder() / name, digests=digests)
    return digests
