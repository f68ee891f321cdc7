"""Tells what fl-jax wrote from a user's file of the same name, which is never replaced or removed.

A report's page names its figures, as it has in every release. So it is written before them and
removed after them, and a kill leaves no figure that it does not name.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from fl_jax.errors import UsageError
from fl_jax.runs.files import write_whole

PAGE, FIGURES = "report.html", "figures"

_TITLE = " · fl-jax</title>"
_CAPTION = re.compile(r"Files: figures/([\w-]+)\.[^<]*</figcaption>")
_BOTH = (".pdf", ".png")
_USUAL = "wer_against_(noise|epsilon|bytes)|wer_by_speaker|attack|gain|layers|bound"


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


def require_free(folder: Path, sections: Iterable[str]) -> None:
    """Refuses a user's file that a report of these stages or modes might replace."""
    page, possible = folder / PAGE, _possible_figures(folder, sections)
    own = _own_files(folder, possible)
    refuse_to_replace(path for path in (page, *possible) if path.exists() and path not in own)


def replace_report(
    folder: Path, sections: Collection[str], page: str, files: Mapping[str, bytes]
) -> None:
    """Nothing stays of an earlier report, which may state an ε that its run has since passed."""
    require_free(folder, sections)
    folder.mkdir(0o700, parents=True, exist_ok=True)  # The page has names and transcripts.
    withdraw_report(folder, sections)
    write_whole(folder / PAGE, page)
    for name, content in files.items():
        write_whole(folder / FIGURES / name, content)


def withdraw_report(folder: Path, sections: Iterable[str] = ()) -> None:
    """Removes the page and its figures."""
    for path in _own_files(folder, _possible_figures(folder, sections)):
        path.unlink(missing_ok=True)


def _possible_figures(folder: Path, sections: Iterable[str]) -> list[Path]:
    names = "|".join([_USUAL, *(re.escape(f"learning_{section}") for section in sections)])
    return [x for x in _figures(folder) if re.fullmatch(rf"({names})(_\d+)?", x.stem)]


def _figures(folder: Path) -> list[Path]:
    return sorted(x for x in folder.glob(f"{FIGURES}/*") if x.suffix in (".pdf", ".png", ".csv"))


def _own_files(folder: Path, possible: Iterable[Path]) -> list[Path]:
    """The page comes last."""
    page = folder / PAGE
    text = page.read_text("utf-8", "replace") if page.is_file() else ""
    is_own = _TITLE in text
    named = set(_CAPTION.findall(text)) if is_own else set()
    is_whole = is_own and "</html>" in text
    if not is_whole and ((folder / "run.json").exists() or is_study_folder(folder)):
        # The page is damaged or lost. A report draws each figure in both formats.
        named |= {x.stem for x in possible if all(is_drawn(x.with_suffix(s)) for s in _BOTH)}
        # A power cut or a full disk may leave only the start of a page.
        is_own |= "<!doctype html>\n".startswith(text.strip("\0\n"))
    return [x for x in _figures(folder) if x.stem in named] + [page] * is_own
