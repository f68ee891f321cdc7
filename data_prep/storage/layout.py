"""What lies where in a prepared folder. A change here needs a new `FORMAT_VERSION`."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 3

DATASET_NAME = "utterances"
DATASET_VERSION = "1.0.0"
_JSON_KEYS = ("ids", "facts", "transcripts")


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


@dataclass(frozen=True)
class Index:
    """Everything about a split but its audio, so that choosing clients reads no shard.

    Arrays with an entry per utterance follow the order of the stored records.
    """

    speakers: list[str]  # sorted
    speaker_index: NDArray[np.int32]
    samples: NDArray[np.int64]
    text_lengths: NDArray[np.int64]  # in characters
    texts: str  # end to end: one string loads far faster than a million
    shard_lengths: NDArray[np.int64]
    ids: list[str] | None = None
    facts: dict[str, list[str | None]] = field(default_factory=dict)  # a value for each speaker
    transcripts: list[str] | None = None  # as the source had them

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        arrays: dict[str, Any] = vars(self) | {"speakers": np.array(self.speakers, np.str_)}
        arrays |= {key: json.dumps(arrays[key]) for key in _JSON_KEYS}
        for key in ("texts", *_JSON_KEYS):
            arrays[key] = np.frombuffer(arrays[key].encode(), np.uint8)
        np.savez_compressed(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open("rb") as file, np.load(file) as stored:
            arrays = dict(stored)
        arrays |= {key: json.loads(arrays[key].tobytes()) for key in _JSON_KEYS if key in arrays}
        arrays["speakers"] = arrays["speakers"].tolist()
        arrays["texts"] = arrays["texts"].tobytes().decode()
        return cls(**arrays)
