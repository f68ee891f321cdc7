"""Keeps a run's canaries, so that neither a resume nor an attack has to make them again."""

import dataclasses
import io
import zipfile

import numpy as np

from fl_jax.data.canaries import CanaryPairs
from fl_jax.runs.files import FORMAT_VERSION, DamagedFile, write_whole
from fl_jax.runs.folder import RunFolder


def save_canaries(folder: RunFolder, canaries: CanaryPairs) -> None:
    arrays, file = dataclasses.asdict(canaries), io.BytesIO()
    np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    write_whole(folder.canaries, file.getvalue())


def load_canaries(folder: RunFolder) -> CanaryPairs:
    """Only those whose digest run.json has: an attack on any others would find nothing."""
    try:
        with np.load(io.BytesIO(folder.canaries.read_bytes())) as stored:
            canaries = CanaryPairs(stored["audio"], stored["texts"], stored["coins"])
    except (FileNotFoundError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise DamagedFile(folder.canaries) from error
    if canaries.digest != folder.read_record().get("canaries"):
        raise DamagedFile(folder.canaries, "It is not the one that this run wrote: put that back.")
    return canaries
