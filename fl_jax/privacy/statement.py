"""A guarantee in words."""

import decimal
from collections.abc import Iterable, Mapping
from typing import Any

# What a statement may have to add, on account of a starting model or of the corpus.
FINE_TUNING = "it covers the fine-tuning alone, not what the pretrained model has heard"
VOUCHED = "it assumes that the exported starting model never used these speakers"
LOOKS_SPLIT = (
    "it covers one speaker name, and the corpus looks as if one person is split into several "
    "(`fl-jax prepare --speaker-map` joins them)"
)


def rounded_up(value: float, digits: int = 3) -> str:
    """Never below the value: an ε, or the noise that it needs, is not true if rounded down.

    >>> rounded_up(7.991), rounded_up(8.0), rounded_up(0.012301)
    ('8', '8', '0.0124')
    """
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(format(value, '.15g'))):g}"


def delta_text(value: float) -> str:
    """A δ is not true if rounded down either.

    >>> delta_text(1e-5), delta_text(1 / 69_506_000)
    ('1e-05', '1.43873e-08')
    """
    return rounded_up(value, 6)


def statement(guarantee: Mapping[str, Any]) -> str:
    """The fields of a `Guarantee` as one line, or the reason why there is no ε."""
    if guarantee["epsilon"] is None:
        return f"no ε: {guarantee['reason']}"
    # Summaries of older formats lack the last two keys.
    sampling, noise = guarantee["sampling"], guarantee.get("noise", "independent")
    separation = guarantee.get("separation", 1)
    cohorts = f"{'Poisson' if sampling == 'poisson' else 'fixed-size'} cohorts"
    if separation > 1 or sampling == "separated":
        cohorts += f" with a separation of {separation:,}"
    details = [
        f"z = {rounded_up(guarantee['noise_multiplier'], 5)}",
        f"σ_DP = {rounded_up(guarantee['sigma'], 5)}",
        *{"independent": [], "blt": ["BLT noise"], "banded": ["banded noise"]}[noise],
        cohorts,
        f"{guarantee['adjacency']} adjacency",
        f"{guarantee['accountant'].upper()} accountant",
    ]
    notes = [*guarantee.get("scope", ()), seed_note(guarantee)]
    if noise != "independent":
        notes.append("checkpoints hold this noise's buffers, and must stay secret")
    return (
        f"ε = {rounded_up(guarantee['epsilon'])} at δ = {delta_text(guarantee['delta'])} "
        f"({', '.join(details)}); {'; '.join(notes)}"
    )


def seed_note(guarantee: Mapping[str, Any]) -> str:
    """Whoever knows the seed knows the noise, so an ε is never stated without this."""
    if "secret_seed" not in guarantee:
        return "it assumes a secret seed"
    return {
        True: "secret seed",
        False: "known seed, which reveals the noise: for a release, train anew with "
        "privacy.secret_seed=true",
        None: "it assumes a secret seed, which fl-jax 0.1 did not record",
    }[guarantee["secret_seed"]]


def seed_kind(secret: bool | None) -> str:
    """`seed_note` in a word."""
    return {True: "secret", False: "known", None: "unrecorded"}[secret]


def scope_kind(scope: str) -> str:
    """Those clauses in a word or two each."""
    words = {
        FINE_TUNING: "fine-tuning alone",
        VOUCHED: "speakers vouched new",
        LOOKS_SPLIT: "people may be split",
    }
    return ", ".join(word for clause, word in words.items() if clause in scope)


def all_secret(seeds: Iterable[bool | None]) -> bool | None:
    """False if any seed is known, and otherwise None if any was not recorded."""
    kinds = set(seeds)
    if False in kinds:
        return False
    return None if None in kinds else True


def statements(own: Mapping[str, Any]) -> list[str]:
    """A run's own guarantee and, apart from it, any extrapolation."""
    if not (larger := own.get("extrapolated")):
        return [statement(own)]
    return [
        statement(own),
        f"not this model's: {larger['population']:,} clients in cohorts of "
        f"{larger['cohort_size']:,} would have {statement(larger)}",
    ]
