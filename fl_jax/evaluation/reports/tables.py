"""Scores as tables: for people, and as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from fl_jax.privacy.accounting.caveats import scope_kind
from fl_jax.privacy.accounting.statement import delta_text, rounded_up, seed_kind
from fl_jax.speech.scores.speaker_errors import FEW_SPEAKERS, interval_text

Row = dict[str, Any]

SMALL_NOTE = f"* Under {FEW_SPEAKERS} speakers: too few to conclude much."
EXTRAPOLATED = {
    f"extrapolated_{key}": key for key in ("epsilon", "delta", "population", "cohort_size")
}


def by_stage(arms: Sequence[Row]) -> dict[str, list[dict[str, str]]]:
    """A table for people for each stage and test data, without its empty columns."""
    tables: dict[str, list[dict[str, str]]] = {}
    for arm in arms:
        title = arm["stage"]
        if len({x.get("test_scored_on") for x in arms if x["stage"] == title and x["seeds"]}) > 1:
            title += f", on {arm.get('test_scored_on') or 'nothing yet'}"
        tables.setdefault(title, []).append(_readable(arm))
    for name, rows in tables.items():
        filled = [key for key in all_columns(rows) if any(row.get(key) for row in rows)]
        tables[name] = [{key: row.get(key, "") for key in filled} for row in rows]
    return tables


def _readable(arm: Row) -> dict[str, str]:
    def score(key: str) -> str:
        values = (arm.get(key), arm.get(f"{key}_std"))
        return " ± ".join(f"{value:.1f}" for value in values if value is not None)

    def extrapolated() -> str:
        epsilon, delta, clients, cohort = (arm.get(column) for column in EXTRAPOLATED)
        if epsilon is None or delta is None:
            return ""
        size = f"{cohort:,} of {clients:,} clients"
        return f"{rounded_up(epsilon)} at δ = {delta_text(delta)}, for {size}"

    def difference() -> str:
        if arm.get("paired_difference") is None:
            return ""
        if arm["paired_with"] == describe(arm["arm"]):
            return "baseline"
        ends = [end for end in (arm["paired_low"], arm["paired_high"]) if end is not None]
        return f"{arm['paired_difference']:+.1f} ({interval_text(ends, signed=True) or 'none'})"

    seed, own = seed_kind(arm.get("secret_seed")), arm.get("own_epsilon")
    return {
        **arm["arm"],
        **arm["tuned"],
        "dev WER": score("dev_wer"),
        "test WER": score("test_wer"),
        "paired difference (95% interval)": difference(),
        "published": score("published_wer"),
        "ε": "" if arm["epsilon"] is None else rounded_up(arm["epsilon"]),
        "own ε": "" if own is None or own == arm["epsilon"] else rounded_up(own),
        "δ": "" if arm.get("delta") is None else delta_text(arm["delta"]),
        "Gaussian DP μ": "" if arm.get("mu") is None else rounded_up(arm["mu"]),
        "noise seed": "" if arm["epsilon"] is None else seed,
        "ε scope": scope_kind(arm.get("epsilon_scope") or ""),
        "extrapolated ε": extrapolated(),
        "seeds": str(arm["seeds"]),
        **{key: str(arm[key] or "") for key in ("diverged", "unfinished")},
        "dev scored on": arm.get("dev_scored_on") or "",
        "test scored on": arm.get("test_scored_on") or "",
    }


def all_columns(rows: Sequence[Row]) -> list[str]:
    """Every key. Those that only some rows have are labels, which go before the scores."""
    return list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))


def describe(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def speakers_text(count: int) -> str:
    return f"{count:,}{'*' * (count < FEW_SPEAKERS)}"


def paired_row(found: Row, first: str, second: str) -> dict[str, str]:
    """A result of `paired`, with those headings for its two WERs."""
    return {
        "speakers": speakers_text(found["speakers"]),
        first: f"{found['wers'][0]:.1f}",
        second: f"{found['wers'][1]:.1f}",
        "difference": f"{found['difference']:+.1f}",
        "95% interval": interval_text(found["interval"], signed=True),
    }


def verdict(found: Row) -> str:
    if found["small"]:
        return "These are too few speakers to call either better."
    low, high = found["interval"]
    if low <= 0 <= high:
        return "Neither is shown to be better."
    return f"The {'second' if high < 0 else 'first'} is better."


def as_csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """With a byte-order mark, by which a spreadsheet knows UTF-8."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in (header, *rows))
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
