"""All that the commands print goes through here, so that users' text stays text."""

import sys
from collections.abc import Mapping, Sequence

from fl_jax.printable import printable
from fl_jax.progress import console

# The most that leave room for the lines around them, on a screen of 24.
ROWS_ON_SCREEN = 12


def show(*lines: str) -> None:
    """Results. Each stays one line, whatever it holds and whatever the terminal can encode."""
    text = "".join(f"{printable(line)}\n" for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def tell(message: str) -> None:
    """On standard error, above any progress bar. A line break may be a name's, so none is kept."""
    console.out(printable(message.replace("\n", " ")), highlight=False)


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """The first column stands to the left, and the others to the right."""
    lines = [list(map(printable, line)) for line in (rows[0], *(row.values() for row in rows))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *others in lines:
        show("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())
