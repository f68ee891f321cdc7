"""Which files in a folder are a report's own. No other is ever replaced or removed.

The page names its figures, as it has in every release. So it is written before them and removed
after them, and a kill leaves no figure that it does not name.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from fl_jax.runs.files import write_whole
from fl_jax.runs.stored.ownership import is_drawn, is_study_folder, refuse_to_replace

PAGE, FIGURES = "report.html", "figures"

_TITLE = " · fl-jax</title>"
_CAPTION = re.compile(r"Files: figures/([\w-]+)\.[^<]*</figcaption>")
_BOTH = (".pdf", ".png")
_USUAL = (
    "wer_against_noise",
    "wer_against_epsilon",
    "wer_against_bytes",
    "wer_by_speaker",
    "attack",
    "gain",
    "layers",
    "bound",
)


def require_free(folder: Path, sections: Iterable[str]) -> None:
    """Refuses a user's file that a report of these stages or modes might replace."""
    page, possible = folder / PAGE, _possible_figures(folder, sections)
    own = _own_files(folder, possible)
    refuse_to_replace(path for path in (page, *possible) if path.exists() and path not in own)


def replace(folder: Path, sections: Collection[str], page: str, files: Mapping[str, bytes]) -> None:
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
    names = "|".join([*_USUAL, *(re.escape(f"learning_{section}") for section in sections)])
    return [x for x in _figures(folder) if re.fullmatch(rf"({names})(_\d+)?", x.stem)]


def _figures(folder: Path) -> list[Path]:
    return sorted(x for x in folder.glob(f"{FIGURES}/*") if x.suffix in (".pdf", ".png", ".csv"))


def _own_files(folder: Path, possible: Iterable[Path]) -> list[Path]:
    """The page comes last."""
    page = folder / PAGE
    text = page.read_text("utf-8", "replace") if page.is_file() else ""
    named = set(_CAPTION.findall(text)) if _TITLE in text else set()
    is_whole = _TITLE in text and "</html>" in text
    if not is_whole and ((folder / "run.json").exists() or is_study_folder(folder)):
        # The page is damaged or lost. A report draws each figure in both formats.
        named |= {x.stem for x in possible if all(is_drawn(x.with_suffix(s)) for s in _BOTH)}
        is_own = _TITLE in text or _is_remnant(text)
    else:
        is_own = _TITLE in text
    return [x for x in _figures(folder) if x.stem in named] + [page] * is_own


def _is_remnant(text: str) -> bool:
    """What a power cut or a full disk leaves of the start of a page."""
    return "<!doctype html>\n".startswith(text.strip("\0\n"))
