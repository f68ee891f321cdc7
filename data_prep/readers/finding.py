"""Finds a corpus among the folders that wrap it, its audio, and the splits that were asked for."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ..errors import CorpusError

_MAX_DEPTH = 4
_DATA_ROOT = re.compile(r"^(\$data_root|\$?\{data_root\})/*")


def find_folders(root: Path, pattern: str, depth: int = _MAX_DEPTH) -> list[Path]:
    """The outermost folders at or under `root` in which the glob `pattern` matches."""
    if any(root.glob(pattern)):
        return [root]
    if depth == 0:
        return []
    children = sorted(root.glob("[!._]*/"))  # neither hidden folders nor __MACOSX
    return [folder for child in children for folder in find_folders(child, pattern, depth - 1)]


def by_name(folders: Sequence[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for folder in folders:
        name = folder.resolve().name if folder.name in ("", "..") else folder.name
        if name in named:
            raise CorpusError(
                f"Both {named[name]} and {folder} are named {name}. Point --source at one of them."
            )
        named[name] = folder
    return named


def choose_splits(available: Collection[str], wanted: Sequence[str] | None) -> list[str]:
    """The wanted splits, or all of them, in the corpus's order."""
    if unknown := [name for name in wanted or () if name not in available]:
        raise CorpusError(
            f"The corpus has no split {unknown[0]!r}. Choose --splits from: {', '.join(available)}."
        )
    return [name for name in available if wanted is None or name in wanted]


class AudioFinder:
    """Tools write paths from their working directory, which as a rule is at or above the list."""

    def __init__(self, folder: Path, data_root: str | Path | None = None) -> None:
        self._used: set[Path] = set()
        self._bases = [folder, *folder.resolve().parents[:2], Path.cwd()]
        if data_root is not None:
            self._bases = [Path(data_root).expanduser()]
            if not self._bases[0].is_dir():
                raise CorpusError(f"There is no folder {data_root}. Check --data-root.")

    def __call__(self, written: str) -> Path:
        file = _DATA_ROOT.sub("", written.replace("\\", "/"))  # as written on Windows
        for base in self._bases:
            # Path.exists would raise an error for a name that is too long.
            if os.path.exists(path := base / file):  # noqa: PTH110
                if not file.startswith("/"):
                    self._used.add(base)
                return path
        return self._bases[0] / file

    def narrow(self) -> bool:
        """Keeps only the nearest folder that has served, and says whether others had too."""
        used = [base for base in dict.fromkeys(self._bases) if base in self._used]
        self._bases = used[:1] or self._bases
        return len(used) > 1
