"""The errors that a user can mend."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class UsageError(ValueError):
    """A line or two that name the cause and the remedy. The command line shows no traceback."""


class Diverged(UsageError):
    """A run stopped because its weights, or all of its updates, were NaN or infinite."""


class BadValue(UsageError):
    """It names the value, but not the file or section that the value came from."""


class CannotWrite(UsageError, OSError):
    """The system refused to write to a place."""


@contextlib.contextmanager
def writing(place: str | Path, then: str = "") -> Iterator[None]:
    """Names the place, which the error of a full disk lacks, and a remedy that fits the cause."""
    try:
        yield
    except OSError as error:
        remedy = "Make room on that disk" if error.errno in NO_ROOM else "Put that right"
        raise CannotWrite(
            f"Cannot write {place}: {error.strerror or error}. {remedy}{then}."
        ) from error


@contextlib.contextmanager
def users_mistake(prefix: str = "") -> Iterator[None]:
    """Around checks of what the user typed: their ValueError becomes a UsageError."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{prefix}{error}") from error
