"""Kaldi data directories: `wav.scp`, `text`, `utt2spk` and, for long recordings, `segments`."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import CorpusError, LineError
from ..records import Clip, Listing, Part, Skipped
from .finding import AudioFinder, by_name, choose_splits, find_folders
from .formats import numbers
from .formats.lines import read_mapping
from .formats.pipes import NotUnderstood, piped_part
from .language import stated_language

_SPLIT_NAME = re.compile("train|dev|test|eval|valid")
_FACTS = ("gender", "age", "accent")


def read(
    *,
    source: Path,
    splits: Sequence[str] | None = None,
    language: str | None = None,
    data_root: Path | None = None,
) -> Listing:
    """Each directory is a split. A lone one is `train`, unless it is named like a split."""
    folders = by_name(find_folders(source, "wav.scp"))
    if not folders:
        raise CorpusError(
            "Found no wav.scp in the source. "
            "Point --source at a Kaldi data directory, or at a folder with one for each split."
        )
    if len(folders) == 1 and not _SPLIT_NAME.match(next(iter(folders))):
        folders = {"train": folders.popitem()[1]}
    found, same_people = {}, list[tuple[str, str]]()
    for split in choose_splits(folders, splits):
        folder = folders[split]
        speakers = _pairs(folder / "utt2spk", "UTTERANCE SPEAKER")
        found[split] = list(_utterances(folder, speakers, AudioFinder(folder, data_root)))
        same_people += _speakers_of_copies(folder, speakers or {})
    return Listing.of(found, language or stated_language(found), same_people=same_people)


def _utterances(
    folder: Path, speakers: dict[str, str] | None, find: AudioFinder
) -> Iterator[Clip | Skipped]:
    recordings = _recordings(folder / "wav.scp", find)
    texts = {name: text for name, (_, text) in read_mapping(folder / "text").items()}
    is_cut = (folder / "segments").exists()
    audio = _segments(folder / "segments", recordings) if is_cut else recordings
    known = {x: read_mapping(path) for x in _FACTS if (path := folder / f"spk2{x}").exists()}
    languages = read_mapping(path) if (path := folder / "utt2lang").exists() else {}
    for name in sorted({*texts, *(speakers or ()), *audio}):
        if name not in audio:
            yield Skipped(name, "not in segments" if is_cut else f"{name} is not in wav.scp")
        elif isinstance(own := audio[name], Skipped):
            yield own
        elif name not in texts:
            yield Skipped(name, "not in text")
        elif speakers is not None and name not in speakers:
            yield Skipped(name, "not in utt2spk")
        else:
            (file, part), speaker = own, speakers[name] if speakers else None
            facts = tuple((x, of[speaker][1]) for x, of in known.items() if speaker in of)
            facts += (("language", languages[name][1]),) if name in languages else ()
            yield Clip(file, speaker, texts[name], part, name, facts)


def _recordings(table: Path, find: AudioFinder) -> dict[str, tuple[str, Part]]:
    """Each recording's file, as written and as found."""
    recordings = {}
    for name, (line, entry) in read_mapping(table).items():
        try:
            is_command = entry.endswith("|")
            recordings[name] = piped_part(entry, find) if is_command else (entry, Part(find(entry)))
        except NotUnderstood as word:
            raise LineError(
                table,
                line,
                f"this is a command, and fl-jax runs none. It reads those that decode one file "
                f"with flac, sph2pipe, sox or ffmpeg, but not {str(word)!r}. Give the audio file",
            ) from word
    return recordings


def _pairs(table: Path, expected: str) -> dict[str, str] | None:
    if not table.exists():
        return None
    pairs = {}
    for name, (line, value) in read_mapping(table).items():
        if len(value.split()) != 1:
            raise LineError(table, line, f"expected {expected}, with spaces only between them")
        pairs[name] = value
    return pairs


def _speakers_of_copies(folder: Path, speakers: dict[str, str]) -> set[tuple[str, str]]:
    """`utt2uniq` ties each perturbed copy to its original, which need not be in the directory."""
    first, pairs = dict(speakers), set()
    for name, original in (_pairs(folder / "utt2uniq", "UTTERANCE ORIGINAL") or {}).items():
        if name in speakers:
            pairs.add((speakers[name], first.setdefault(original, speakers[name])))
    return pairs


def _segments(
    table: Path, recordings: dict[str, tuple[str, Part]]
) -> Mapping[str, tuple[str, Part] | Skipped]:
    segments: dict[str, tuple[str, Part] | Skipped] = {}
    for name, (line, value) in read_mapping(table).items():
        try:
            recording, first, last, *channel = value.split()
            start, end = numbers.seconds(first), numbers.seconds(last)
            channels = numbers.channels(" ".join(channel))
        except ValueError as error:
            expected = "UTTERANCE RECORDING START END [CHANNEL], in seconds such as 1.25"
            raise LineError(table, line, f"expected {expected}") from error
        if recording in recordings:
            file, part = recordings[recording]
            # A command that has chosen a channel gives no other.
            part = dataclasses.replace(part, channels=part.channels or channels)
            segments[name] = f"{file} ({name})", part.between(start, None if end == -1 else end)
        else:
            segments[name] = Skipped(name, f"{recording} is not in wav.scp")
    return segments
