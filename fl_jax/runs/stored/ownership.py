"""Tells what fl-jax wrote from a user's file of the same name."""

import json
from collections.abc import Iterable
from pathlib import Path

from fl_jax.errors import UsageError


def refuse_to_replace(foreign: Iterable[Path]) -> None:
    if names := ", ".join(map(str, foreign)):
        raise UsageError(
            f"This would replace {names}, which fl-jax did not write.\n"
            "Move that away, or write to another place."
        )


def is_study_folder(folder: Path) -> bool:
    """Whether a sweep has written its tables here."""
    try:
        content = json.loads((folder / "study.json").read_bytes())
    except (OSError, ValueError):  # A sweep's lock shows that it was damaged, and not another's.
        return (folder / ".tables.lock").exists()
    return isinstance(content, dict) and content.keys() >= {"format_version", "arms", "runs"}


def is_drawn(path: Path) -> bool:
    """Matplotlib signs each PNG, PDF and SVG."""
    return path.is_file() and b"Matplotlib" in path.read_bytes()
