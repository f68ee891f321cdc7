"""Common Voice (Mozilla): a folder per language, with `clips/` and a table per split."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import CorpusError
from ..records import Clip, Listing, Skipped
from .finding import by_name, choose_splits, find_folders
from .tables import Row, read_table

_COLUMNS = ("client_id", "path", "sentence")  # the others come and go between releases
_STANDARD_SPLITS = ("train", "dev", "test")
_NOT_SPLITS = (
    "clip_durations",
    "reported",
    "times",
    "unvalidated_sentences",
    "validated_sentences",
)
_TABLES = "[!.]*.tsv"


def read(
    *, source: Path, splits: Sequence[str] | None = None, language: str | None = None
) -> Listing:
    """`language` picks among several languages, and overrides the one that the release states."""
    folder_name, folder = _language_folder(source, language)
    tables = _tables(folder)
    clips: dict[str, list[Clip]] = {}
    skipped = []
    for split in choose_splits(tables, splits or _default_splits(tables)):
        clips[split] = []
        for row in read_table(tables[split], _COLUMNS):
            if fault := _fault(row):
                skipped.append(Skipped(f"{split}.tsv, line {row.line}", fault))
            else:
                clips[split].append(_clip(row, folder))
                language = language or row.cells.get("locale")
    return Listing(clips, language or folder_name, skipped=skipped)  # early releases have no locale


def _language_folder(source: Path, language: str | None) -> tuple[str, Path]:
    folders = by_name(find_folders(source, "clips/"))
    if language in folders:
        return language, folders[language]
    if len(folders) > 1:
        raise CorpusError(f"Choose one language with --language, from: {', '.join(folders)}.")
    if not any(map(_tables, folders.values())):
        raise CorpusError(
            "Found no clips/ folder with *.tsv tables beside it in the source. "
            "Point --source at a Common Voice archive, or at a language's folder in it."
        )
    return folders.popitem()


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


def _fault(row: Row) -> str | None:
    return row.fault or next(
        (f"no {column}" for column in ("client_id", "path") if not row.cells[column]), None
    )


def _clip(row: Row, folder: Path) -> Clip:
    speaker, name, text = (row.cells[column] for column in _COLUMNS)
    file = name if "." in name else f"{name}.mp3"  # early releases leave the suffix out
    return Clip.of_file(file, speaker, text, folder / "clips" / file)
