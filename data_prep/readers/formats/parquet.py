"""Parquet files, as Hugging Face's datasets writes them, with the audio inside."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import CorpusError
from .documents import Record

_ROWS_AT_ONCE = 16
_BUFFER_BYTES = 2**20


class Extracted(NamedTuple):
    """Audio that was inside the file: its name there, and where it lies now."""

    name: str
    path: Path


def read_parquet(path: Path, scratch: Path) -> Iterator[Record]:
    """Each row's audio goes to a file in `scratch`, so that none of it is held."""
    import pyarrow  # Slow to import.
    import pyarrow.parquet

    folder, number = Path(tempfile.mkdtemp(dir=scratch)), 0
    try:
        # Without these, it would read a whole row group at once, which may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    values = {
                        column: _cell(value, f"{path.stem}-{number}", folder / f"{number}-{i}")
                        for i, (column, value) in enumerate(row.items())
                    }
                    yield Record(f"row {number}", values)
    except pyarrow.ArrowException as error:
        raise CorpusError(f"Cannot read {path} as Parquet: {error}. Get a whole copy.") from error
    pyarrow.default_memory_pool().release_unused()


def _cell(value: Any, default_name: str, file: Path) -> Any:
    if isinstance(value, bytes):
        value = {"bytes": value, "path": None}
    if isinstance(value, dict) and value.keys() >= {"bytes", "path"}:
        if value["bytes"] is None:
            return value["path"]
        file.write_bytes(value["bytes"])
        return Extracted(value["path"] or default_name, file)
    if isinstance(value, float) and math.isnan(value):
        return None
    return str(value) if isinstance(value, int | float) else value
