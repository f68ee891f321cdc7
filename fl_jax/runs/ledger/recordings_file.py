"""Keeps which recordings lie behind a run's weights, for a run that starts from them."""

import io
import zipfile
from collections.abc import Sequence

import numpy as np

from fl_jax.data.recordings import Recordings
from fl_jax.runs.files import FORMAT_VERSION, write_whole
from fl_jax.runs.folder import RunFolder


def save_recordings(folder: RunFolder, corpora: Sequence[Recordings]) -> None:
    arrays = {
        f"{number}.{field}": np.asarray(values)
        for number, recordings in enumerate(corpora)
        for field, values in recordings._asdict().items()
    }
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, count=len(corpora), **arrays)
    write_whole(folder.recordings, file.getvalue())


def add_recordings(folder: RunFolder, corpora: Sequence[Recordings]) -> None:
    before = load_recordings(folder)
    distinct = {(x.corpus, *x.speakers): x for x in (*before, *corpora)}
    if len(distinct) > len(before):
        save_recordings(folder, list(distinct.values()))


def load_recordings(folder: RunFolder) -> list[Recordings]:
    """Empty if the file is missing or damaged."""
    try:
        with np.load(io.BytesIO(folder.recordings.read_bytes())) as stored:
            return [
                Recordings(
                    str(stored[f"{number}.corpus"]),
                    stored[f"{number}.speakers"].tolist(),
                    stored[f"{number}.speaker_index"],
                    stored[f"{number}.digests"],
                )
                for number in range(stored["count"])
            ]
    except (FileNotFoundError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return []
