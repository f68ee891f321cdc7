"""Unpacks tar and zip files, writing nothing outside the folder given."""

import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import CorpusError
from .records import Progress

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


def is_archive(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name)) and path.is_file()


def archive_stem(path: Path) -> str:
    return _SUFFIX.sub("", path.name)


def unpack(archive: Path, folder: Path, progress: Progress) -> None:
    """Reports progress in bytes of the archive."""
    extract = _extract_zip if archive.suffix.lower() == ".zip" else _extract_tar
    size = archive.stat().st_size
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with archive.open("rb") as file:
            for _ in extract(file, folder):
                progress(file.tell(), size)
    except tarfile.FilterError as error:
        raise CorpusError(f"{archive} is unsafe to unpack: {error}. Get a clean copy.") from error
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise CorpusError(f"Cannot unpack {archive}: {cause}. Get a complete copy.") from error
    progress(size, size)


def _extract_tar(file: BinaryIO, folder: Path) -> Iterator[str]:
    with tarfile.open(fileobj=file) as tar:
        for member in tar:
            tar.extract(member, folder, set_attrs=False, filter="data")
            yield member.name
        while tar.fileobj.read(2**20):  # gzip compares its checksum only at the very end
            pass


def _extract_zip(file: BinaryIO, folder: Path) -> Iterator[str]:
    with zipfile.ZipFile(file) as zip_file:
        for member in zip_file.infolist():
            yield zip_file.extract(member, folder)  # strips `..` and roots, and makes no links
