"""Common Voice (Mozilla): a folder per language, with `clips/` and a table per split.

A release of Spontaneous Speech has `audios/` and one table instead.
"""

from collections.abc import Sequence
from pathlib import Path

from ..errors import CorpusError
from ..records import Clip, Listing, Part, Skipped
from .finding import by_name, choose_splits, find_folders
from .formats.lines import Record
from .formats.tables import read_table

# The others come and go between releases.
_COLUMNS = {name: (name,) for name in ("client_id", "path", "sentence")}
_SPONTANEOUS_COLUMNS = {name: (name,) for name in ("client_id", "audio_file", "transcription")}
_SPONTANEOUS_TABLE = "ss-corpus-*.tsv"
_FACTS = ("gender", "age", "accent", "accents", "variant")
_STANDARD_SPLITS = ("train", "dev", "test")
_NOT_SPLITS = (
    "clip_durations",
    "reported",
    "times",
    "unvalidated_sentences",
    "validated_sentences",
)
_TABLES = "[!.]*.[tT][sS][vV]"


def read(
    *, source: Path, splits: Sequence[str] | None = None, language: str | None = None
) -> Listing:
    """`language` picks among several languages, and overrides the one that the release states."""
    if folders := find_folders(source, _SPONTANEOUS_TABLE):
        return _read_spontaneous(folders, splits, language)
    by_language = by_name(find_folders(source, "clips/"))
    if not any(map(_tables, by_language.values())):
        raise CorpusError(
            "Found no clips/ folder with *.tsv tables beside it in the source. "
            "Point --source at a Common Voice archive, or at a language's folder in it."
        )
    folder_name, folder = _chosen(by_language, language)
    tables = _tables(folder)
    found: dict[str, list[Clip | Skipped]] = {}
    for split in choose_splits(tables, splits or _default_splits(tables)):
        found[split] = []
        for row in read_table(tables[split], _COLUMNS):
            found[split].append(_clip(row, list(_COLUMNS), tables[split], folder / "clips"))
            if not row.fault:
                language = language or row.values.get("locale")
    return Listing.of(found, language or folder_name)  # early releases have no locale


def _read_spontaneous(
    folders: Sequence[Path], splits: Sequence[str] | None, language: str | None
) -> Listing:
    paths = (path for folder in folders for path in sorted(folder.glob(_SPONTANEOUS_TABLE)))
    locale, table = _chosen({x.stem.removeprefix("ss-corpus-"): x for x in paths}, language)
    found: dict[str, list[Clip | Skipped]] = {}
    for row in read_table(table, _SPONTANEOUS_COLUMNS):
        split = "" if row.fault else row.values.get("split", "train").lower()
        clip = _clip(row, list(_SPONTANEOUS_COLUMNS), table, table.parent / "audios")
        found.setdefault(split or "unassigned", []).append(clip)
    return Listing.of({x: found[x] for x in choose_splits(found, splits)}, language or locale)


def _chosen(by_language: dict[str, Path], language: str | None) -> tuple[str, Path]:
    if language in by_language:
        return language, by_language[language]
    if len(by_language) > 1:
        raise CorpusError(f"Choose one language with --language, from: {', '.join(by_language)}.")
    return by_language.popitem()


def _tables(folder: Path) -> dict[str, Path]:
    found = {path.stem: path for path in sorted(folder.glob(_TABLES))}
    names = dict.fromkeys([*_STANDARD_SPLITS, *found])
    return {name: found[name] for name in names if name in found and name not in _NOT_SPLITS}


def _default_splits(tables: dict[str, Path]) -> list[str] | None:
    """`validated` repeats the clips of train, dev and test, so it only stands in for them."""
    standard = [
        name
        for name in _STANDARD_SPLITS
        if name in tables and any(read_table(tables[name], _COLUMNS))
    ]
    if "train" not in standard and "validated" in tables:
        return ["validated"]
    if not standard:
        raise CorpusError(
            f"No validated clips are listed. Choose --splits from: {', '.join(tables)}."
        )
    return standard


def _clip(row: Record, columns: Sequence[str], table: Path, audio: Path) -> Clip | Skipped:
    speaker, name, text = (row.values[column] for column in columns)
    file = name if "." in name or not name else f"{name}.mp3"  # early releases leave it out
    facts = tuple((fact, row.values[fact]) for fact in _FACTS if row.values.get(fact))
    clip = Clip(file, speaker, text, Part(audio / file), facts=facts)
    fault = row.fault or clip.fault
    return Skipped(f"{table.name}, {row.place}", fault) if fault else clip
