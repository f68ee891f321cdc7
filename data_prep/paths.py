"""The paths that users give, which libraries may take for URLs or patterns."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import CorpusError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*:)(//?)")


def is_url(given: str | Path) -> bool:
    """A Path keeps one slash of a URL's two, so that counts unless such a folder exists."""
    found = _SCHEME.match(str(given))
    return found is not None and (found[2] == "//" or not Path(found[1]).is_dir())


def local_path(given: str | Path) -> Path:
    """With `~` expanded. A URL would else become a local folder, lost with its machine."""
    if is_url(given):
        raise CorpusError(
            f"{given} is a URL, and fl-jax reads and writes only local files. Mount or download "
            "it and give that path, or write hf:ORG/NAME for a model on the hub."
        )
    return Path(given).expanduser()


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """Another name for it. Orbax and TFDS misread a path with `[`, `**` or a backslash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        alias = Path(f"/proc/self/fd/{descriptor}")
        yield alias if alias.is_dir() else folder.resolve()
    finally:
        os.close(descriptor)
