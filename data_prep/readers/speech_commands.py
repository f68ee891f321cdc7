"""Speech Commands (Pete Warden, Google): the full release, or the mini excerpt.

A clip is `WORD/SPEAKER_nohash_N.wav`, and its folder's name is its transcript.
"""

import hashlib
from pathlib import Path

from ..errors import CorpusError
from ..records import Clip, Listing, Part, Skipped
from .finding import find_folders
from .formats.lines import read_lines

_LISTS = {"dev": "validation_list.txt", "test": "testing_list.txt"}
_CLIPS = "[!_.]*/[!.]*.wav"  # neither `_background_noise_` nor what macOS adds to an archive
_HASH_BUCKETS = 2**27


def read(*, source: Path) -> Listing:
    """Splits by the publisher's list files, or without them by the publisher's hash rule."""
    folders = find_folders(source, _CLIPS)
    if len(folders) != 1:
        raise CorpusError(
            f"Found {len(folders) or 'no'} folders with WORD/*.wav in the source. Point --source "
            "at the archive, or at the folder that holds yes/, no/ and the other words."
        )
    (source,) = folders

    listed = _listed_splits(source)
    splits: dict[str, list[Clip]] = {"train": [], "dev": [], "test": []}
    skipped = []
    for path in sorted(source.glob(_CLIPS)):
        word = path.parent.name
        file = f"{word}/{path.name}"
        speaker, marker, _ = path.name.partition("_nohash_")
        if not (speaker and marker):
            skipped.append(Skipped(file, "no speaker before _nohash_ in the name"))
            continue
        split = _hashed_split(speaker) if listed is None else listed.get(file, "train")
        splits[split].append(Clip(file, speaker, word, Part(path), f"{word}/{path.stem}"))
    absent = [file for file in listed or () if not (source / file).exists()]
    skipped += [Skipped(file, "no such file") for file in absent]
    return Listing(splits, language="en", skipped=skipped)


def _listed_splits(source: Path) -> dict[str, str] | None:
    """The split of each held-out file, or None for a release without lists."""
    missing = [name for name in _LISTS.values() if not (source / name).is_file()]
    if len(missing) == len(_LISTS):
        return None
    if missing:  # going on would train on held-out speakers
        raise CorpusError(f"{source} lacks {missing[0]}. Restore it, or remove the other list too.")
    return {
        file: split
        for split, name in _LISTS.items()
        for _, line in read_lines(source / name)
        for file in line.split()
    }


def _hashed_split(speaker: str) -> str:
    digest = hashlib.sha1(speaker.encode(), usedforsecurity=False).hexdigest()
    percentile = int(digest, 16) % _HASH_BUCKETS * 100 / (_HASH_BUCKETS - 1)
    return "dev" if percentile < 10 else "test" if percentile < 20 else "train"
