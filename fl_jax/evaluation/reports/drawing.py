"""What all figures share, so that they go into a paper as they are."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from fl_jax.evaluation.reports.tables import Row, all_columns, as_csv
from fl_jax.printable import printable

Item = TypeVar("Item")

# In inches: one column of a two-column paper, and both.
COLUMN, PAGE = 3.25, 6.75

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Labels are the user's text.
    "font.size": 8,
    "axes.titlesize": 7,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.handlelength": 3.2,
    "pdf.fonttype": 42,  # Embedded as TrueType: many venues refuse Type 3.
    "savefig.dpi": 200,
}

# Okabe and Ito's colours. In grey, the marker and the dashes still tell series apart.
_LOOKS = [
    ("#000000", "o", "-"),
    ("#E69F00", "s", "--"),
    ("#0072B2", "^", "-."),
    ("#009E73", "D", ":"),
    ("#D55E00", "v", (0, (6, 1.5))),
    ("#CC79A7", "P", (0, (3, 1, 1, 1, 1, 1))),
    ("#56B4E9", "X", (0, (1, 3))),
    ("#777777", "*", (0, (3, 3))),
]
_LINE_HEIGHT = 0.145
_LINE_LENGTH = 48


class Plot(NamedTuple):
    """A figure, the name of its files, the words around it, and a row for each of its points.

    Attributes:
      settings: Exactly those of all its runs, which the figure itself has only in plain words.
    """

    name: str
    title: str
    caption: str
    figure: Figure
    points: list[Row]
    settings: str = ""


def look(series: int) -> dict[str, Any]:
    return dict(zip(("color", "marker", "linestyle"), _LOOKS[series % len(_LOOKS)], strict=True))


def few_at_a_time(series: Sequence[Item]) -> list[Sequence[Item]]:
    """Even shares, each of no more than one figure can tell apart."""
    size = math.ceil(len(series) / math.ceil(len(series) / len(_LOOKS)))
    return [series[start : start + size] for start in range(0, len(series), size)]


def column(*heights: float) -> tuple[Figure, list[Axes]]:
    """Panels above each other, with these heights in inches."""
    figure = Figure(figsize=(COLUMN, sum(heights)), layout="constrained")
    return figure, list(figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0])


def panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """`count` panels in rows across the page, each `height` inches tall."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(PAGE, rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def label(figure: Figure, *title: object) -> None:
    """Puts lines above the first panel and its legend below the last, and makes room for both."""
    lines = [textwrap.fill(str(line), _LINE_LENGTH) for line in title if line]
    figure.axes[0].set_title("\n".join(lines))
    handles, names = figure.axes[0].get_legend_handles_labels()
    if len(names) > 1:
        lines += (names := [textwrap.fill(name, _LINE_LENGTH) for name in names])
        figure.legend(handles, names, loc="outside lower left")
    added = _LINE_HEIGHT * sum(line.count("\n") + 1 for line in lines)
    figure.set_figheight(figure.get_figheight() + added)


def as_files(plot: Plot) -> dict[str, bytes]:
    """Its PNG, PDF and CSV, by their names."""
    for text in plot.figure.findobj(Text):  # Matplotlib's warning would quote a control character.
        text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
    files = {f"{plot.name}.csv": points_csv(plot.points)}
    for kind in ("png", "pdf"):
        plot.figure.savefig(file := io.BytesIO(), format=kind)
        plot.figure.set_layout_engine("none")  # Once is enough, and it takes most of the time.
        files[f"{plot.name}.{kind}"] = file.getvalue()
    return files


def points_csv(points: Sequence[Row]) -> bytes:
    columns = all_columns(points)
    return as_csv(columns, (map(point.get, columns) for point in points))


def plain_number(value: float, position: float = 0) -> str:
    """A tick's label. Matplotlib's own for log scales is TeX, which `STYLE` turns off."""
    return f"{value:.3g}" if np.isfinite(value) else ""
