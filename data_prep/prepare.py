"""Turns a corpus into a prepared folder, which appears whole or not at all."""

import contextlib
import inspect
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .errors import CorpusError
from .readers import speech_commands, synthetic
from .records import Listing

# A reader's keyword parameters are the options of its kind.
_READERS: dict[str, Callable[..., Listing]] = {
    "synthetic": synthetic.read,
    "speech_commands": speech_commands.read,
}

KINDS = tuple(_READERS)


def prepare(
    kind: str,
    out: Path,
    *,
    source: Path | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Prepares a corpus in `out` and returns the contents of its `report.json`.

    Args:
        kind: One of `KINDS`.
        out: A folder that is empty or does not exist yet.
        source: The corpus as its publisher ships it. The synthetic corpus has none.
        progress: Called on the caller's thread with the clips done, and the total if known.
        **options: The kind's own settings: `speakers` and `seed` for `synthetic`.

    Raises:
        CorpusError: An argument is wrong, or no clip is usable. A bad clip among good ones is
            no error: the report lists it under `skipped`.
    """
    if source is not None:
        options["source"] = Path(source)
    listing = _read(kind, options)
    with _staged(Path(out)) as folder:
        from .store import write_store  # only now: it imports tensorflow-datasets, which is slow

        return write_store(folder, kind, listing, progress)


def _read(kind: str, options: dict[str, Any]) -> Listing:
    if kind not in _READERS:
        raise CorpusError(f"Unknown kind of corpus {kind!r}. Choose from: {', '.join(KINDS)}.")
    reader = _READERS[kind]
    known = inspect.signature(reader).parameters
    if unknown := [name for name in options if name not in known]:
        raise CorpusError(
            f"The {kind} corpus takes no {' or '.join(unknown)}. Its options: {', '.join(known)}."
        )
    return reader(**options)


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yields a folder beside `out`, on the same file system, and renames it to `out` on success."""
    target = out.resolve()
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise CorpusError(
                f"{out} exists and is not an empty folder. Remove it, or pick another."
            )
        if target.is_mount() or target == Path.cwd():  # a rename cannot stand in for these
            raise CorpusError(
                f"{out} is a mount point or the working directory. Pick a folder inside it."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            ".incomplete", f".{target.name}.", target.parent
        ) as scratch:
            # One level down, because a temporary directory is readable by its owner alone.
            folder = Path(scratch, "corpus")
            folder.mkdir()
            yield folder
            folder.rename(target)
    except OSError as error:
        raise CorpusError(
            f"Cannot write {out}: {error}. Pick a new folder on a writable disk with room."
        ) from error
