"""Fetches the archives whose addresses and checksums tensorflow-datasets ships.

Its own downloader starts a broken transfer from nothing, and these files reach 30 GB.
"""

import hashlib
import importlib.metadata
import os
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import platformdirs
import requests

from . import locks
from .errors import NO_ROOM, CorpusError
from .records import Progress

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**16
_OR_BY_HAND = "or fetch the file yourself and give it as --source."


@dataclass(frozen=True)
class Download:
    url: str
    size: int
    sha256: str
    name: str


def published(dataset: str) -> list[Download]:
    """The files of a dataset in the tensorflow-datasets catalogue."""
    table = importlib.metadata.distribution("tensorflow-datasets").locate_file(
        f"tensorflow_datasets/datasets/{dataset}/checksums.tsv"
    )
    rows = map(str.split, table.read_text().splitlines())
    return [Download(url, int(size), sha256, name) for url, size, sha256, name in rows]


def cache_folder() -> Path:
    return platformdirs.user_cache_path("fl-jax") / "downloads"


def fetch(download: Download, progress: Progress) -> Path:
    """The file in the cache. One that has been damaged there is fetched again."""
    path = cache_folder() / download.name
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o700)
        with locks.held(f"{path}.lock"):
            if not (path.exists() and _matches(download, path)):
                _complete(download, partial, progress)
                if not _matches(download, partial):
                    partial.unlink()
                    raise CorpusError(
                        f"{download.url} does not match its published checksum, so it was "
                        f"discarded. Try again, {_OR_BY_HAND}"
                    )
                partial.rename(path)
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else error.response.reason
        raise _not_fetched(download, cause) from error
    except OSError as error:
        remedy = "Make room there" if error.errno in NO_ROOM else "Change XDG_CACHE_HOME"
        raise CorpusError(
            f"Cannot write {path}: {error.strerror}. {remedy}, {_OR_BY_HAND}"
        ) from error
    return path


def _not_fetched(download: Download, cause: str) -> CorpusError:
    return CorpusError(
        f"Cannot download {download.url} ({cause}). Run the command again to resume, {_OR_BY_HAND}"
    )


def _complete(download: Download, partial: Path, progress: Progress) -> None:
    """Whatever a server answers, `partial` never becomes shorter."""
    held = _size(partial)
    if held >= download.size:
        return
    headers = {"Range": f"bytes={held}-", "Accept-Encoding": "identity"}
    with requests.get(
        download.url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
    ) as reply:
        reply.raise_for_status()
        is_resumed = reply.status_code == HTTPStatus.PARTIAL_CONTENT
        another = _not_fetched(download, "the server sent something else, such as an error page")
        wanted = str(download.size - held * is_resumed)
        if reply.headers.get("Content-Length", wanted) != wanted:
            raise another
        # A reply from the very start has to get further than `partial` to take its place.
        target = partial if is_resumed or not held else partial.with_suffix(".anew")
        try:
            with target.open("ab" if is_resumed else "wb") as file:
                for chunk in reply.iter_content(_CHUNK_BYTES):
                    file.write(chunk)
                    progress(file.tell(), download.size)
            if _size(target) != download.size:
                os.truncate(target, held * is_resumed)
                raise another
        finally:
            if _size(target) > _size(partial):
                target.replace(partial)
            partial.with_suffix(".anew").unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _matches(download: Download, path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == download.sha256
