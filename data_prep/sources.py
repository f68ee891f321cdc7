"""From a folder, an archive or no source at all, to files that a reader can list."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from .archives import archive_stem, is_archive, unpack
from .errors import CorpusError
from .readers import librispeech
from .readers.finding import choose_splits
from .records import TransferProgress

log = logging.getLogger(__name__)


def open_source(
    kind: str,
    source: Path | None,
    splits: Sequence[str] | None,
    scratch: Path,
    progress: TransferProgress,
) -> Path:
    """Returns `source` where it can be read in place, or else `scratch`, with it unpacked there."""
    if source is None:
        archives = _download(kind, splits, progress)
    elif not source.exists():
        raise CorpusError(f"There is no {source}. Check the path after --source.")
    elif is_archive(source):
        archives = [source]
    elif kind == "librispeech" and (archives := librispeech.packed_splits(source, splits)):
        (scratch / "unpacked").symlink_to(source.resolve())  # for splits that lie beside them
    else:
        return source
    for archive in archives:
        # Under its own name, which is all that tells the language of an early Common Voice.
        folder = scratch / archive_stem(archive)
        unpack(archive, folder, functools.partial(progress, f"unpacking {archive.name}"))
    return scratch


def _download(kind: str, splits: Sequence[str] | None, progress: TransferProgress) -> list[Path]:
    from . import downloads  # Here, since only this needs the network.

    if kind not in ("librispeech", "speech_commands"):
        raise CorpusError(f"A {kind} corpus cannot be downloaded. Give your copy with --source.")
    files = {archive_stem(Path(file.name)): file for file in downloads.published(kind)}
    names = choose_splits(files, splits) if kind == "librispeech" else ["speech_commands_v0.02"]
    gigabytes = sum(files[name].size for name in names) / 1e9
    log.info("Keeping %.1f GB of downloads in %s.", gigabytes, downloads.cache_folder())
    return [
        downloads.fetch(files[name], functools.partial(progress, f"downloading {files[name].name}"))
        for name in names
    ]
