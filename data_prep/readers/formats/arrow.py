"""Parquet and Arrow files, as Hugging Face's datasets writes them, with the audio inside."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import CorpusError
from .lines import Record

SUFFIXES = (".parquet", ".arrow")

_ROWS_AT_ONCE = 16
_BUFFER_BYTES = 2**20


class Extracted(NamedTuple):
    """Audio that was inside the file: its name there, and where it lies now."""

    name: str
    path: Path


def read_rows(path: Path, scratch: Path, features: Any = None) -> Iterator[Record]:
    """Each row's audio goes to a file in `scratch`, so that none of it is held.

    Args:
      features: Hugging Face's description of the columns. By default, the file's own.
    """
    import pyarrow  # Slow to import.

    folder, number = Path(tempfile.mkdtemp(dir=scratch)), 0
    try:
        for batch in _batches(path):
            labels = _class_labels(features, batch.schema.metadata or {})
            for row in batch.to_pylist():
                number += 1
                row |= {key: of.get(row[key]) for key, of in labels.items() if key in row}
                values = {
                    column: _cell(value, f"{path.stem}-{number}", folder / f"{number}-{i}")
                    for i, (column, value) in enumerate(row.items())
                }
                yield Record(f"row {number}", values)
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "filename", None):  # Not of reading, but of writing to `scratch`.
            raise
        kind = path.suffix[1:].title()
        raise CorpusError(f"Cannot read {path} as {kind}: {error}. Get a whole copy.") from error
    pyarrow.default_memory_pool().release_unused()


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    if path.suffix.lower() == ".parquet":
        # Without these, it would read a whole row group at once, which may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                yield batch.replace_schema_metadata(file.schema_arrow.metadata)
        return
    with pyarrow.memory_map(str(path)) as mapped:
        for batch in pyarrow.ipc.open_stream(mapped):
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield batch.slice(start, _ROWS_AT_ONCE)


def _class_labels(features: Any, metadata: dict[bytes, bytes]) -> dict[str, dict[Any, str]]:
    """For each column of classes, their names by number. -1 is no class."""
    try:
        features = features or json.loads(metadata[b"huggingface"])["info"]["features"]
        classes = {key: x for key, x in features.items() if isinstance(x, dict) and "names" in x}
        return {key: dict(enumerate(x["names"])) for key, x in classes.items()}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _cell(value: Any, default_name: str, file: Path) -> Any:
    if isinstance(value, bytes):
        value = {"bytes": value, "path": None}
    if isinstance(value, dict) and value.get("array") and value.get("sampling_rate"):
        # `map` leaves audio decoded. Its channels come first.
        samples = np.transpose(np.float32(value["array"]))
        import soundfile

        soundfile.write(file, samples, int(value["sampling_rate"]), "FLOAT", format="WAV")
        return Extracted(value.get("path") or default_name, file)
    if isinstance(value, dict) and value.keys() >= {"bytes", "path"}:
        if value["bytes"] is None:
            return value["path"]
        file.write_bytes(value["bytes"])
        return Extracted(value["path"] or default_name, file)
    if isinstance(value, float) and math.isnan(value):
        return None
    return str(value) if isinstance(value, int | float) else value
