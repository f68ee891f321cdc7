"""Writes shards with tensorflow-datasets. No other module imports it, since that is slow."""

import errno
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from ..paths import plainly_named
from ..records import EncodedClip
from . import layout

Shards = Mapping[str, Sequence[Iterable[EncodedClip]]]

_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENAMETOOLONG)


def write_shards(folder: Path, shards: Shards) -> None:
    """Stores each split's shards under `folder`, consuming them one at a time and in order."""
    # TFDS makes a folder for downloads, used or not.
    with plainly_named(folder) as plain, tempfile.TemporaryDirectory(dir=plain) as downloads:
        try:
            _Builder(plain, shards).download_and_prepare(
                download_dir=downloads,
                download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            )
        except RuntimeError as error:  # ArrayRecord gives the system's error only as text
            for code in _WRITE_FAILURES:
                if os.strerror(code) in str(error):
                    raise OSError(code, os.strerror(code)) from error
            raise


# GeneratorBasedBuilder would hold a split in memory to shuffle it, and import TensorFlow past 1 GB.
class _Builder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    name = layout.DATASET_NAME
    VERSION = tfds.core.Version(layout.DATASET_VERSION)
    # Nothing is downloaded. Looking for checksums imports a package that TFDS does not declare.
    url_infos = None

    def __init__(self, folder: Path, shards: Shards) -> None:
        super().__init__(data_dir=folder, file_format="array_record")
        self._shards = shards

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Speech prepared by fl-jax. `audio` is 16-bit mono FLAC at 16 kHz.",
            features=tfds.features.FeaturesDict(
                {
                    "speaker": tfds.features.Text(),
                    "text": tfds.features.Text(),
                    # tfds.features.Audio needs TensorFlow.
                    "audio": tfds.features.Tensor(shape=(), dtype=np.str_),
                }
            ),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        return {
            layout.stored_name(split): [functools.partial(_examples, shard) for shard in shards]
            for split, shards in self._shards.items()
        }

    def _log_download_bytes(self) -> None:
        """TFDS would print a banner on standard output."""

    def _log_download_done(self) -> None:
        """TFDS would print a banner on standard output."""


def _examples(clips: Iterable[EncodedClip]) -> Iterator[tuple[int, dict[str, str | bytes]]]:
    for key, encoded in enumerate(clips):
        example: dict[str, str | bytes] = {
            "speaker": encoded.clip.speaker or "",
            "text": encoded.clip.text,
            "audio": encoded.flac,
        }
        yield key, example
        # TFDS has written it by now, but keeps every example of a shard in order to count them.
        example.clear()
