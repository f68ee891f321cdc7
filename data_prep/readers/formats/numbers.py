"""Times and channels, as tools and people write them. Each raises ValueError for anything else."""

import math
import re

_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}


def seconds(text: str, has_decimal_commas: bool = False) -> float:
    """
    >>> seconds("1.5"), seconds("1,5"), seconds("0:01:01.5")
    (1.5, 1.5, 61.5)
    """
    if not has_decimal_commas and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError("its comma may mark decimals or thousands")
    parts = text.replace(",", ".").split(":")
    try:
        total = sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))
    except ValueError:
        total = math.nan
    if not math.isfinite(total) or len(parts) > 3:
        raise ValueError("it is not a time in seconds")
    return total


def samples(text: str) -> int:
    if not (whole := re.fullmatch(r"(\d+)(\.0)?", text)):
        raise ValueError("start and stop count samples; for seconds, name them start and end")
    return int(whole[1])


def channels(text: str) -> tuple[int, ...]:
    """Counted from 0.

    >>> channels("1"), channels("B"), channels("[0, 2]"), channels("average")
    ((1,), (1,), (0, 2), ())
    """
    if (word := text.lower()) in _SIDES:
        return (_SIDES[word],)
    if word in ("", "average"):
        return ()
    return tuple(int(x.removesuffix(".0")) for x in word.strip("[]").split(","))
