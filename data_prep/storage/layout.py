"""Where things lie in a prepared folder. A change here needs a new `FORMAT_VERSION`."""

import re
from pathlib import Path

FORMAT_VERSION = 3

DATASET_NAME = "utterances"
DATASET_VERSION = "1.0.0"


def stored_name(split: str) -> str:
    """A split's name in paths and in tensorflow-datasets, which takes few characters.

    >>> stored_name("dev-clean"), stored_name("dev.other")
    ('dev-clean', 'dev_2e_other')
    """
    return re.sub(r"[^\w-]|^[_-]", lambda match: f"_{ord(match[0]):x}_", split)


def report_path(folder: Path) -> Path:
    return folder / "report.json"


def index_path(folder: Path, split: str) -> Path:
    return folder / "index" / f"{stored_name(split)}.npz"


def shard_paths(folder: Path, split: str, shards: int) -> list[Path]:
    """The ArrayRecord files of a split, as tensorflow-datasets names them."""
    dataset = folder / DATASET_NAME / DATASET_VERSION
    return [
        dataset / f"{DATASET_NAME}-{stored_name(split)}.array_record-{shard:05d}-of-{shards:05d}"
        for shard in range(shards)
    ]
