"""What the report's figures share."""

import textwrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

_PAIRED = [colormaps["tab20"](index) for index in range(20)]

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Labels are the user's text.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=_PAIRED[::2] + _PAIRED[1::2]),
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,
    "savefig.dpi": 130,
}


class Plot(NamedTuple):
    """A figure, the name of its files, and the words around it."""

    name: str
    title: str
    caption: str
    figure: Figure


def panels(count: int, columns: int, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    """`count` panels in rows, each `height` inches tall."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(6 if columns == 1 else 10, rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def wrapped(text: str, width: int = 50) -> str:
    return textwrap.fill(text, width)


def plain_number(value: float, position: float = 0) -> str:
    """A tick's label. Matplotlib's own for log scales is TeX, which `STYLE` turns off."""
    return f"{value:.3g}" if np.isfinite(value) else ""
