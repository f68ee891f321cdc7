"""Finds a corpus among the folders that wrap it, and the splits that the user asked for."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..errors import CorpusError

_MAX_DEPTH = 4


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
