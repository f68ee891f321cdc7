"""Kaldi data directories: `wav.scp`, `text`, `utt2spk` and, for long recordings, `segments`."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..audio import read_segment
from ..errors import CorpusError, LineError
from ..records import Clip, Listing, Skipped
from .finding import by_name, choose_splits, find_folders
from .lines import read_mapping

_SPLIT_NAME = re.compile("train|dev|test|eval|valid")
_NON_SPEECH = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")  # <unk>, [noise]


class _Segment(NamedTuple):
    recording: str
    start: float
    end: float | None  # None: to the end of the recording


def read(*, source: Path, splits: Sequence[str] | None = None, language: str = "en") -> Listing:
    """Each directory is a split. A lone one is `train`, unless it is named like a split."""
    folders = by_name(find_folders(source, "wav.scp"))
    if not folders:
        raise CorpusError(
            "Found no wav.scp in the source. "
            "Point --source at a Kaldi data directory, or at a folder with one for each split."
        )
    if len(folders) == 1 and not _SPLIT_NAME.match(next(iter(folders))):
        folders = {"train": folders.popitem()[1]}
    clips, skipped = {}, []
    for split in choose_splits(folders, splits):
        results = list(_utterances(folders[split]))
        clips[split] = [result for result in results if isinstance(result, Clip)]
        skipped += [result for result in results if isinstance(result, Skipped)]
    return Listing(clips, language, skipped=skipped)


def _utterances(folder: Path) -> Iterator[Clip | Skipped]:
    recordings = _recordings(folder)
    texts = {name: text for name, (_, text) in read_mapping(folder / "text").items()}
    speakers = _speakers(folder / "utt2spk")
    segments = _segments(folder / "segments") if (folder / "segments").exists() else None
    for name in sorted({*texts, *speakers, *(recordings if segments is None else segments)}):
        segment = segments.get(name) if segments else None
        recording = segment.recording if segment else name
        if segments is not None and segment is None:
            yield Skipped(name, "not in segments")
        elif recording not in recordings:
            yield Skipped(name, f"{recording} is not in wav.scp")
        elif name not in texts:
            yield Skipped(name, "not in text")
        elif name not in speakers:
            yield Skipped(name, "not in utt2spk")
        else:
            file, path = recordings[recording]
            text = _NON_SPEECH.sub(" ", texts[name])
            if segment:
                load = functools.partial(read_segment, path, segment.start, segment.end)
                yield Clip(f"{file} ({name})", speakers[name], text, load)
            else:
                yield Clip.of_file(file, speakers[name], text, path)


def _recordings(folder: Path) -> dict[str, tuple[str, Path]]:
    """Each recording's file, as written and as found."""
    table = folder / "wav.scp"
    # Kaldi reads from the working directory, which is as a rule the recipe's, above data/SPLIT.
    bases = [folder, *folder.resolve().parents[:2], Path.cwd()]
    recordings = {}
    for name, (line, file) in read_mapping(table).items():
        if file.endswith("|"):
            raise LineError(
                table,
                line,
                "this is a command, and fl-jax runs none. "
                "Give the path of a WAV, FLAC, MP3 or Ogg file, at any sample rate",
            )
        found = (base / file for base in bases if (base / file).exists())
        recordings[name] = file, next(found, folder / file)
    return recordings


def _speakers(table: Path) -> dict[str, str]:
    speakers = {}
    for name, (line, speaker) in read_mapping(table).items():
        if len(speaker.split()) != 1:
            raise LineError(table, line, "expected UTTERANCE SPEAKER, with no space in either")
        speakers[name] = speaker
    return speakers


def _segments(table: Path) -> dict[str, _Segment]:
    segments = {}
    for name, (line, value) in read_mapping(table).items():
        try:
            recording, *times = value.split()
            start, end = map(float, times)
        except ValueError:
            start = end = math.nan
        if not math.isfinite(start + end):
            raise LineError(
                table, line, "expected UTTERANCE RECORDING START END, in seconds such as 1.25"
            )
        segments[name] = _Segment(recording, start, None if end == -1 else end)
    return segments
