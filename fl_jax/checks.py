"""Checks on the numbers that users give. NaN passes none of them."""

import math
import numbers
from collections.abc import Collection

from fl_jax.errors import BadValue


def require_positive(name: str, value: float, *, or_zero: bool = False) -> None:
    if not (math.isfinite(value) and (value >= 0 if or_zero else value > 0)):
        wanted = "zero or more" if or_zero else "above zero"
        raise BadValue(f"{name} must be a finite number, {wanted}; got {value}")


def require_count(name: str, value: int, *, least: int = 1, most: int | None = None) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise BadValue(f"{name} must be a whole number, {least} or more; got {value}")
    if most is not None and value > most:
        raise BadValue(f"{name} cannot exceed {most:,}; got {value:,}")


def require_fraction(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise BadValue(f"{name} must be at least 0 and below 1; got {value}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise BadValue(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def require_cohort(population: int, cohort_size: int) -> None:
    require_count("population", population)
    require_count("cohort_size", cohort_size)
    if cohort_size > population:
        raise BadValue(
            f"cohort_size ({cohort_size:,}) cannot exceed the population ({population:,} clients)"
        )


def require_delta(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise BadValue(f"{name} must lie between 0 and 1; got {value}")
