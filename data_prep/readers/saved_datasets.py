"""The folders that Hugging Face's `save_to_disk` writes: one for each split."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import CorpusError
from .finding import find_folders
from .formats.lines import read_lines

_DICT, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"
OWN_FILES = (_DICT, _STATE, _INFO)
_USUAL_NAME = re.compile(r"(train|dev|test|eval|val|valid|validation)([-_.](clean|other).*)?")


def saved_splits(source: Path) -> dict[Path, str]:
    """Each dataset's folder, with the name that it was saved under."""
    found: dict[Path, str] = {}
    for folder in find_folders(source, _DICT):
        found |= {folder / name: name for name in _names(folder / _DICT, "splits")}
    for folder in [] if found else find_folders(source, _STATE):
        name = folder.resolve().name
        # Both halves of `train_test_split` call themselves train, so the folder's name comes first.
        if not (folder.resolve().with_name(_DICT).exists() or _USUAL_NAME.fullmatch(name)):
            name = str(_document(folder / _STATE).get("_split") or "train")
        found[folder] = re.split(r"[\[+]", name)[0]  # As in train[:10%].
    return found


def shards(folder: Path) -> list[Path]:
    """Not every Arrow file there: `map` leaves its cache beside them."""
    return [folder / name for name in _names(folder / _STATE, "_data_files", "filename")]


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
