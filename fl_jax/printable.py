"""Users' text, made safe to show."""

import re

# Control characters but the tab, line separators, bidi overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: str) -> str:
    r"""A name from a corpus must not move the cursor, or fake a line that states ε.

    >>> print(printable("a\x1b[2Kb\nε = 1\u202e"))
    a\x1b[2Kb\nε = 1\u202e
    """
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)
