"""Where things lie in a prepared folder. A change here needs a new `FORMAT_VERSION`."""

from pathlib import Path

FORMAT_VERSION = 1

DATASET_NAME = "utterances"
DATASET_VERSION = "1.0.0"


def report_path(folder: Path) -> Path:
    return folder / "report.json"


def index_path(folder: Path, split: str) -> Path:
    return folder / "index" / f"{split}.npz"


def shard_paths(folder: Path, split: str, shards: int) -> list[Path]:
    """The ArrayRecord files of a split, as tensorflow-datasets names them."""
    dataset = folder / DATASET_NAME / DATASET_VERSION
    return [
        dataset / f"{DATASET_NAME}-{split}.array_record-{shard:05d}-of-{shards:05d}"
        for shard in range(shards)
    ]
