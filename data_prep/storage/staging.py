"""Makes a folder appear whole or not at all, and never in place of another's files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import NO_ROOM, CorpusError, require_utf8


@contextlib.contextmanager
def staged(out: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a folder that becomes `out` on success, and a scratch folder that is then deleted."""
    target = out.resolve()
    require_utf8(target)
    try:
        _check_is_free(out)
        # On the file system of `out`, so that a rename can finish the job.
        nearest = next(parent for parent in target.parents if parent.exists())
        with tempfile.TemporaryDirectory(".incomplete", f".{target.name}.", nearest) as temporary:
            folder, scratch = Path(temporary, "corpus"), Path(temporary, "source")
            folder.mkdir(0o700)  # It will hold people's speech and names.
            scratch.mkdir()
            yield folder, scratch
            target.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(target)  # fails if `out` has gained files in the meantime
    except OSError as error:
        if error.errno in NO_ROOM:
            raise CorpusError(
                f"The disk that holds {out} is full. Make room, or pick a folder on another disk."
            ) from error
        raise CorpusError(
            f"Cannot prepare {out}: {error}. "
            "Check that the source is readable, and pick a new folder on a writable disk with room."
        ) from error


def _check_is_free(out: Path) -> None:
    target = out.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CorpusError(f"{out} exists and is not an empty folder. Pick a new one.")
    if target.is_mount() or target == Path.cwd():  # a rename cannot stand in for these
        raise CorpusError(
            f"{out} is a mount point or the working directory. Pick a folder inside it."
        )
