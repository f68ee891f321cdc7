"""A guarantee in words."""

import decimal
from collections.abc import Mapping
from typing import Any


def rounded_up(epsilon: float) -> str:
    """Three significant digits, never below the value: an ε that is rounded down is not true.

    >>> rounded_up(7.991), rounded_up(8.0), rounded_up(0.012301)
    ('8', '8', '0.0124')
    """
    context = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(repr(epsilon))):g}"


def statement(guarantee: Mapping[str, Any]) -> str:
    """The fields of a `Guarantee` as one line, or the reason why there is no ε."""
    if guarantee["epsilon"] is None:
        return f"no ε: {guarantee['reason']}"
    sampling = {"poisson": "Poisson", "fixed": "fixed-size"}[guarantee["sampling"]]
    return (
        f"ε = {rounded_up(guarantee['epsilon'])} at δ = {guarantee['delta']:g} "
        f"(z = {guarantee['noise_multiplier']:.6g}, σ_DP = {guarantee['sigma']:.4g}, {sampling} "
        f"cohorts, {guarantee['adjacency']} adjacency, "
        f"{guarantee['accountant'].upper()} accountant)"
    )
