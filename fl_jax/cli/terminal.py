"""Users' text on a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A name from a corpus must not move the cursor, or rewrite a line that states ε.

    >>> print(printable("a\\x1b[2Kb"))
    a\\x1b[2Kb
    """
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
