"""Finds the manifests in a folder, and the split that each is named for."""

import itertools
import json
import logging
import re
from pathlib import Path
from typing import Any

from ..errors import CorpusError
from .finding import find_folders
from .formats.arrow import SUFFIXES
from .formats.lines import read_lines

log = logging.getLogger(__name__)

# The first kind that is there is the one that is read.
_KINDS = (
    ("*supervisions*.json*",),
    ("*cuts*.jsonl.gz",),
    ("*-of-*.parquet",),
    ("*.[cCtT][sS][vV]", "*.jsonl"),
    ("*.parquet",),
    ("*.arrow",),
    ("*.json", "*.jsonl.gz"),
)
_SPLIT = re.compile(
    r"(?<![a-z])(train|training|dev|test|eval|val|valid|validation)(?![a-z]).*", re.IGNORECASE
)
_NOT_OF_THE_NAME = re.compile(
    r"(\.([ct]sv|jsonl?|parquet|arrow|gz))+$|-\d+-of-\d+[^.]*|[-_.]?(manifest|supervisions|cuts)",
    re.IGNORECASE,
)
# These tools name even a lone file, or its folder, for its split.
_NAMED_BY_A_TOOL = re.compile(r"\.(parquet|arrow)$|supervisions.*\.json|cuts.*\.jsonl\.gz")
_ANY_MANIFEST = re.compile(r"^[^.].*\.([ct]sv|jsonl?|parquet)(\.gz)?$", re.IGNORECASE)

_DICT, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"
_SAVED = (_DICT, _STATE, _INFO)
_USUAL_NAME = re.compile(r"(train|dev|test|eval|val|valid|validation)([-_.](clean|other).*)?")


def find_manifests(source: Path) -> dict[Path, str | None]:
    """Each manifest, with the split that it is named for."""
    if source.is_file():
        return (source.name in _SAVED and _saved(source.parent)) or _with_splits([source])
    found = _in_folder(source)
    # Beside a table of the user's own, only a source that is itself a saved dataset is one.
    is_saved = any(x.name in _SAVED or x.suffix == ".arrow" for x in [*found, *source.glob("*")])
    if is_saved and (saved := _saved(source)):
        return saved
    chosen = _with_splits(found)
    for path in sorted([*source.glob("*"), *source.glob("*/*")]):
        split = _split_of(path) if _ANY_MANIFEST.match(path.name) else None
        if split and path not in chosen and split not in chosen.values():
            log.warning("Leaving out %s, which is of another kind or place than the rest.", path)
    return chosen


def _with_splits(found: list[Path]) -> dict[Path, str | None]:
    if len(found) == 1:
        is_named = _NAMED_BY_A_TOOL.search(found[0].name) or _is_audio_folder(found[0])
        return {found[0]: _split_of(found[0]) if is_named else None}
    named = {path: split for path in found if (split := _split_of(path))}
    if not named and found and all(path.suffix in SUFFIXES for path in found):
        _one_for_each_split(dict.fromkeys(found, "train"))
        return dict.fromkeys(found)
    if not named:
        names = ", ".join(path.name for path in found[:5]) or "none"
        raise CorpusError(
            f"Expected one manifest in the source, or one named for each split, and found {names}. "
            "Point --source at the manifest itself."
        )
    for path in found:
        if path not in named:
            log.warning("Leaving out %s, which is named for no split.", path)
    return _one_for_each_split(named)


def _is_audio_folder(path: Path) -> bool:
    """Hugging Face's, in a folder that is named for a split."""
    if not (path.stem == "metadata" and _SPLIT.match(path.absolute().parent.name)):
        return False
    return any("file_name" in line for _, line in itertools.islice(read_lines(path), 5))


def _in_folder(source: Path) -> list[Path]:
    for patterns in _KINDS:
        found = [
            path
            for pattern in patterns
            for folder in find_folders(source, pattern)
            for path in sorted(folder.glob(pattern))
            if not path.name.startswith(".")
        ]
        if found:
            return found
    return []


def _split_of(path: Path) -> str | None:
    """
    >>> [_split_of(Path(name)) for name in ("an4_dev_manifest.json", "test/metadata.csv")]
    ['dev', 'test']
    """
    for name in (_NOT_OF_THE_NAME.sub("", path.name), path.absolute().parent.name):
        if match := _SPLIT.search(name):
            return match[0].lower()
    return None


def _one_for_each_split(named: dict[Path, str]) -> dict[Path, str | None]:
    """Two would be two languages or two copies. Shards lie side by side."""
    first: dict[str, Path] = {}
    for path, split in named.items():
        other = first.setdefault(split, path)
        if other != path and not (other.parent == path.parent and path.suffix in SUFFIXES):
            raise CorpusError(
                f"Both {other} and {path} are named for {split}. Point --source at one of them, or "
                "at its folder."
            )
    return dict(named)


def _saved(source: Path) -> dict[Path, str | None]:
    """The shards that Hugging Face's `save_to_disk` wrote, each with its split's name."""
    found: dict[Path, str] = {}
    for folder in find_folders(source, _DICT):
        found |= {folder / name: name for name in _names(folder / _DICT, "splits")}
    for folder in [] if found else find_folders(source, _STATE):
        name = folder.resolve().name
        # Both halves of `train_test_split` call themselves train, so the folder's name comes first.
        if not (folder.resolve().with_name(_DICT).exists() or _USUAL_NAME.fullmatch(name)):
            name = str(_document(folder / _STATE).get("_split") or "train")
        found[folder] = re.split(r"[\[+]", name)[0]  # As in train[:10%].
    # Not every Arrow file there: `map` leaves its cache beside them.
    shards = {
        folder / file: split
        for folder, split in found.items()
        for file in _names(folder / _STATE, "_data_files", "filename")
    }
    return _one_for_each_split(shards)


def features_beside(shard: Path) -> Any:
    info = shard.with_name(_INFO)
    return _document(info).get("features") if info.exists() else None


def _names(path: Path, key: str, inner: str | None = None) -> list[str]:
    try:
        return [Path(entry[inner] if inner else entry).name for entry in _document(path)[key]]
    except (KeyError, TypeError) as error:
        raise _damaged(path) from error


def _document(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads("".join(line for _, line in read_lines(path))))
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> CorpusError:
    return CorpusError(f"{path} is not as `save_to_disk` writes it. Save the dataset again.")
