"""A user's own list of clips, as CSV, TSV or JSON Lines."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import CorpusError, LineError
from ..records import Clip, Listing
from .finding import choose_splits, find_folders
from .lines import read_lines
from .tables import Row, read_table

_REQUIRED = ("audio", "text", "speaker")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_MANIFESTS = ("[!.]*.[ct]sv", "[!.]*.jsonl")


def read(*, source: Path, splits: Sequence[str] | None = None, language: str = "en") -> Listing:
    manifest = _find_manifest(source) if source.is_dir() else source
    clips: dict[str, list[Clip]] = {}
    for row in _rows(manifest):
        clips.setdefault(_split_name(row), []).append(_clip(manifest, row))
    if not clips:
        raise CorpusError(f"{manifest} lists no clips. Add a row for each recording.")
    return Listing({name: clips[name] for name in choose_splits(clips, splits)}, language)


def _find_manifest(source: Path) -> Path:
    found = [
        path
        for pattern in _MANIFESTS
        for folder in find_folders(source, pattern)
        for path in sorted(folder.glob(pattern))
    ]
    if len(found) != 1:
        names = ", ".join(path.name for path in found[:5]) or "none"
        raise CorpusError(
            f"Expected one .csv, .tsv or .jsonl file in the source, and found {names}. "
            "Point --source at the manifest itself."
        )
    return found[0]


def _rows(manifest: Path) -> Iterator[Row]:
    suffix = manifest.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        raise CorpusError(f"{manifest} is a workbook. Save its sheet as CSV in UTF-8.")
    return _json_rows(manifest) if suffix in _JSON_SUFFIXES else read_table(manifest, _REQUIRED)


def _json_rows(manifest: Path) -> Iterator[Row]:
    remedy = "Write one JSON object on each line"
    for number, line in read_lines(manifest):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_int=str, parse_float=str)  # a speaker may be a number
        except json.JSONDecodeError as error:
            cause = f"invalid JSON at column {error.pos + 1} ({error.msg})"
            raise LineError(manifest, number, f"{cause}. {remedy}") from error
        if not isinstance(record, dict):
            raise LineError(manifest, number, f"this is not an object. {remedy}")
        values = {key.strip().lower(): value for key, value in record.items()}
        if missing := [key for key in _REQUIRED if key not in values]:
            raise LineError(manifest, number, f"there is no key {missing[0]}. Add it")
        cells = {}
        for key in (*_REQUIRED, "split"):
            if not isinstance(value := values.get(key), str | None):
                raise LineError(manifest, number, f"{key} is {json.dumps(value)}. Give a string")
            cells[key] = (value or "").strip()
        yield Row(number, cells)


def _split_name(row: Row) -> str:
    """A typed `Train.` is `train`, and not a split of its own that no experiment would read."""
    name = unicodedata.normalize("NFKC", row.cells.get("split") or "train")
    plain = name.lower().rstrip(".")
    return plain if plain in ("train", "dev", "test") else name


def _clip(manifest: Path, row: Row) -> Clip:
    if row.fault:
        remedy = "Fill in every column, and quote a cell that holds the separator"
        raise LineError(manifest, row.line, f"{row.fault}. {remedy}")
    for column in ("audio", "speaker"):
        if not row.cells[column]:
            raise LineError(manifest, row.line, f"{column} is empty. Fill it in, or delete the row")
    file = row.cells["audio"].replace("\\", "/")  # as written on Windows
    # One person under two spellings would be two clients, with twice the privacy loss.
    speaker = unicodedata.normalize("NFC", row.cells["speaker"])
    return Clip.of_file(file, speaker, row.cells["text"], manifest.parent / file)
