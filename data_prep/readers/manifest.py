"""A list of clips: a user's own, or what NeMo, SpeechBrain, Hugging Face or Lhotse wrote."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import CorpusError
from ..records import Clip, Listing, Part, Skipped
from ..split_names import splits_by_folder
from . import lhotse
from .finding import AudioFinder, choose_splits
from .formats import arrow, numbers
from .formats.columns import ColumnFinder, Columns
from .formats.documents import is_json, read_records
from .formats.lines import Record
from .formats.tables import column_name, read_table
from .language import stated_language
from .manifest_files import features_beside, find_manifests

_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


def read(
    *,
    source: Path,
    scratch: Path,
    splits: Sequence[str] | None = None,
    language: str | None = None,
    data_root: Path | None = None,
    audio_column: str | None = None,
    text_column: str | None = None,
    speaker_column: str | None = None,
    whole_files: bool = False,
) -> Listing:
    """A row that cannot be understood stops it, since its writer can put it right."""
    columns = ColumnFinder({"audio": audio_column, "text": text_column, "speaker": speaker_column})
    manifests = find_manifests(source)
    if splits and set(splits) <= set(manifests.values()):
        manifests = {path: split for path, split in manifests.items() if split in splits}
    found: dict[str, list[Clip | Skipped]] = {}
    for path, own_split in manifests.items():
        find = AudioFinder(path.parent, data_root)
        rows: Sequence[tuple[str, Clip | Skipped]]
        if lhotse.is_lhotse(path):
            rows = [("", clip) for clip in lhotse.clips(path, find)]
        else:
            rows = list(_clips(path, scratch, columns, find, whole_files))
            if find.narrow():  # A missing clip must not be taken from another folder.
                rows = list(_clips(path, scratch, columns, find, whole_files))
        root = data_root or (source if source.is_dir() else source.parent)
        clips = [clip for _, clip in rows]
        defaults = [own_split] * len(rows) if own_split else splits_by_folder(clips, path, root)
        for (split, clip), default in zip(rows, defaults, strict=True):
            found.setdefault(split or default, []).append(clip)
    if not any(found.values()):
        raise CorpusError(f"{next(iter(manifests))} lists no clips. Add a row for each recording.")
    columns.require_no_missed_text()
    found = {name: found[name] for name in choose_splits(found, splits)}
    return Listing.of(found, language or stated_language(found), may_lack_text=True)


def _records(path: Path, columns: ColumnFinder, scratch: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        raise CorpusError(f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    if is_json(path):
        records = read_records(path)
    elif suffix in arrow.SUFFIXES:
        features = features_beside(path) if suffix == ".arrow" else None
        records = arrow.read_rows(path, scratch, features)
    else:
        return read_table(path, columns.required)
    return (Record(x.place, {column_name(k): v for k, v in x.values.items()}) for x in records)


def _clips(
    path: Path, scratch: Path, columns: ColumnFinder, find: AudioFinder, whole_files: bool
) -> Iterator[tuple[str, Clip]]:
    with_speakers: dict[bool, str] = {}
    for record in _records(path, columns, scratch):
        try:
            if record.fault:
                remedy = "Fill in every column, and quote a cell that holds the separator"
                raise ValueError(f"{record.fault}. {remedy}")
            row = _Row(record, columns.of_row(record, path))
            clip = row.clip(find, whole_files)
            if clip.fault:
                raise ValueError(f"{clip.fault}. Put it right, or delete the row")
            yield row.split(), clip
        except ValueError as error:
            raise CorpusError(f"{path}, {record.place}: {error}.") from error
        with_speakers.setdefault(clip.speaker is not None, record.place)
        if len(with_speakers) > 1:
            raise CorpusError(
                f"{path}, {with_speakers[False]}: there is no key speaker, though "
                f"{with_speakers[True]} has one. Add it."
            )


class _Row:
    """Its methods raise ValueError, with the cause and the remedy."""

    def __init__(self, record: Record, columns: Columns) -> None:
        self._record, self._others = record, columns.others
        self._values = {role: record.values[name] for role, name in columns.of.items()}
        audio = self._values["audio"]
        if isinstance(audio, dict) and (file := audio.get("file") or audio.get("path")):
            # SpeechBrain names a part as {"file": ..., "start": ..., "stop": ...}.
            times = {key: audio.get(key) for key in ("start", "stop") if "file" in audio}
            self._values |= times | {"audio": file}

    def split(self) -> str:
        """A typed `Train.` is `train`, and not a split of its own that no experiment would read."""
        name = unicodedata.normalize("NFKC", self._text("split"))
        plain = name.lower().rstrip(".")
        return plain if plain in ("train", "dev", "test") else name

    def clip(self, find: AudioFinder, whole_files: bool) -> Clip:
        if isinstance(audio := self._values["audio"], arrow.Extracted):
            # Any times tell where it was cut from.
            file, part = audio.name, Part(audio.path)
        else:
            file = self._text("audio").replace("\\", "/")
            part = Part(find(file)) if whole_files else self._part(find(file))
        speaker = self._text("speaker") if "speaker" in self._values else None
        others = ((name, self._record.values[name]) for name in self._others)
        facts = tuple((name, x.strip()) for name, x in others if isinstance(x, str) and x.strip())
        name = self._text("id") if isinstance(self._values.get("id"), str) else ""
        return Clip(file, speaker, self._text("text"), part, name, facts)

    def _part(self, path: Path) -> Part:
        channels = self._channels()
        if "stop" in self._values:
            first, stop = (self._number(role, in_samples=True) or 0 for role in ("start", "stop"))
            # For SpeechBrain, a stop that equals the start is the end of the file.
            last = None if stop in (first, 0) else stop
            return Part(path, first, last, channels, in_samples=bool(first or stop))
        start, end = self._number("start"), self._number("end")
        if start is not None and end is None and (duration := self._number("duration")):
            end = start + duration
        return Part(path, start or 0, None if end == -1 else end, channels)

    def _channels(self) -> tuple[int, ...]:
        value = self._values.get("channel") or ""
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        try:
            return numbers.channels(text)
        except ValueError:  # "telephone" is no channel of a file.
            return ()

    def _number(self, role: str, in_samples: bool = False) -> float | None:
        if not (text := self._text(role)):
            return None
        try:
            if in_samples:
                return numbers.samples(text)
            return numbers.seconds(text, self._record.has_decimal_commas)
        except ValueError as error:
            remedy = "Put it right or, if it names no part of the file, give --whole-files"
            raise ValueError(f"{role} is {text!r}: {error}. {remedy}") from error

    def _text(self, role: str) -> str:
        value = self._values.get(role)
        if not isinstance(value, str | None):
            raise ValueError(f"{role} is {json.dumps(value, default=str)[:80]}. Give a string")
        return (value or "").strip()
