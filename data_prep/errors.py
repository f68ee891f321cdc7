"""The errors that a user can put right."""

import errno
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class CorpusError(ValueError):
    """A user's mistake. The message names the cause and the remedy, in a line or two."""


class AudioError(CorpusError):
    """An audio file that cannot be used. `reason` says why, without the path."""

    def __init__(self, path: str | Path, reason: str) -> None:
        formats = "WAV, FLAC, MP3, Ogg, M4A, WebM or SPHERE"
        super().__init__(f"Cannot use {path}: {reason}. Give a {formats} recording.")
        self.reason = reason


class LineError(CorpusError):
    """A line of a text file that cannot be understood."""

    def __init__(self, path: Path, line: int, cause_and_remedy: str) -> None:
        super().__init__(f"{path}, line {line}: {cause_and_remedy}.")


def require_utf8(path: Path) -> None:
    """ArrayRecord opens no other path."""
    try:
        str(path).encode()
    except UnicodeEncodeError as error:
        raise CorpusError(f"The path {path} is not UTF-8. Give the corpus one that is.") from error
