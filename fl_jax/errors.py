"""The errors that a user can mend."""

import contextlib
from collections.abc import Iterator


class UsageError(ValueError):
    """A line or two that name the cause and the remedy. The command line shows no traceback."""


class Diverged(UsageError):
    """A run stopped because its weights, or all of its updates, were NaN or infinite."""


@contextlib.contextmanager
def users_mistake(prefix: str = "") -> Iterator[None]:
    """Around checks of what the user typed: their ValueError becomes a UsageError."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{prefix}{error}") from error
