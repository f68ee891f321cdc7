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
from fl_jax.data_prep.speakers.people import sharing, twins_among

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
    return same_in(recordings_in(folder, splits), other) if len(other.digests) else set()


def same_in(own: Recordings, other: Recordings) -> set[tuple[str, str]]:
    ours, names = len(own.speakers), own.speakers + other.speakers
    owners = np.append(own.speaker_index, ours + other.speaker_index)
    groups = sharing(np.append(own.digests, other.digests), owners)
    return {(names[a], names[b]) for x in groups for a in x if a < ours for b in x if b >= ours}


def twins_in(folder: Path, splits: Sequence[str]) -> dict[str, str]:
    own = recordings_in(folder, splits)
    return twins_among(own.digests, own.speaker_index, own.speakers)


def _digests(folder: Path, fingerprint: str, split: str) -> np.ndarray:
    """Kept in the cache, since they take a pass over all the audio."""
    name = f"recordings-v2-{hashlib.sha256(f'{fingerprint}/{split}'.encode()).hexdigest()[:32]}.npz"
    # A file that is cut short or damaged fails the archive's own checksum.
    with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return np.load(io.BytesIO((cache_folder() / name).read_bytes()))["digests"]
    log.info("Indexing the recordings of %s.", split)
    utterances = load_corpus(folder, split)
    digests = np.fromiter(map(utterances.digest, range(len(utterances))), np.uint64)
    with contextlib.suppress(OSError):  # With no writable home, a run only starts more slowly.
        np.savez(cache_folder() / name, digests=digests)
    return digests
