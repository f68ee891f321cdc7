"""Users' text on a terminal."""

import re
from collections.abc import Mapping, Sequence

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A name from a corpus must not move the cursor, or rewrite a line that states ε.

    >>> print(printable("a\\x1b[2Kb"))
    a\\x1b[2Kb
    """
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """The first column stands to the left, and the others to the right."""
    lines = [list(map(printable, line)) for line in (rows[0], *(row.values() for row in rows))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *others in lines:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())
