"""From a folder, an archive or no source at all, to files that a reader can list."""

import functools
import gzip
import logging
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from .errors import CorpusError
from .readers import librispeech
from .readers.finding import choose_splits
from .records import Progress, TransferProgress

log = logging.getLogger(__name__)

_SUFFIX = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    RuntimeError,  # a zip with a password, or with a compression that Python lacks
)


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
    elif _is_archive(source):
        archives = [source]
    elif kind == "librispeech" and (archives := _packed_splits(source, splits)):
        (scratch / "unpacked").symlink_to(source.resolve())  # for splits that lie beside them
    else:
        return source
    for archive in archives:
        # Under its own name, which is all that tells the language of an early Common Voice.
        folder = scratch / _stem(archive)
        unpack(archive, folder, functools.partial(progress, f"unpacking {archive.name}"))
    return scratch


def _download(kind: str, splits: Sequence[str] | None, progress: TransferProgress) -> list[Path]:
    from . import downloads  # Here, since only this needs the network.

    if kind not in ("librispeech", "speech_commands"):
        raise CorpusError(f"A {kind} corpus cannot be downloaded. Give your copy with --source.")
    files = {_stem(Path(file.name)): file for file in downloads.published(kind)}
    names = choose_splits(files, splits) if kind == "librispeech" else ["speech_commands_v0.02"]
    gigabytes = sum(files[name].size for name in names) / 1e9
    log.info("Keeping %.1f GB of downloads in %s.", gigabytes, downloads.cache_folder())
    return [
        downloads.fetch(files[name], functools.partial(progress, f"downloading {files[name].name}"))
        for name in names
    ]


def _packed_splits(folder: Path, splits: Sequence[str] | None) -> list[Path]:
    """The archives in `folder` that are named after a wanted split which is not unpacked there."""
    archives = {
        _stem(path): path
        for path in sorted(folder.glob("*"))
        if path.name.startswith(("train", "dev", "test")) and _is_archive(path)
    }
    if not archives:
        return []
    unpacked = librispeech.split_folders(folder)
    wanted = choose_splits(archives | unpacked, splits)
    return [archives[name] for name in wanted if name not in unpacked]


def _is_archive(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name)) and path.is_file()


def _stem(path: Path) -> str:
    return _SUFFIX.sub("", path.name)


def unpack(archive: Path, folder: Path, progress: Progress) -> None:
    """Writes nothing outside `folder`, and reports progress in bytes of the archive."""
    size = archive.stat().st_size
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with archive.open("rb") as file:
            if archive.suffix.lower() == ".zip":
                with zipfile.ZipFile(file) as zip_file:
                    for entry in zip_file.infolist():
                        zip_file.extract(entry, folder)  # strips `..` and roots, and makes no links
                        progress(file.tell(), size)
            else:
                with tarfile.open(fileobj=file) as tar:
                    for member in tar:
                        tar.extract(member, folder, set_attrs=False, filter="data")
                        progress(file.tell(), size)
                    while tar.fileobj.read(2**20):  # gzip compares its checksum only at the end
                        pass
    except tarfile.FilterError as error:
        raise CorpusError(f"{archive} is unsafe to unpack: {error}. Get a clean copy.") from error
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise CorpusError(f"Cannot unpack {archive}: {cause}. Get a complete copy.") from error
    progress(size, size)
