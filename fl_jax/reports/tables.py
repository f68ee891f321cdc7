"""A study's arms as tables for people."""

from collections.abc import Sequence
from typing import Any

from fl_jax.privacy.statement import delta_text, rounded_up, scope_kind, seed_kind

Row = dict[str, Any]

EXTRAPOLATED = {
    f"extrapolated_{key}": key for key in ("epsilon", "delta", "population", "cohort_size")
}


def by_stage(arms: Sequence[Row]) -> dict[str, list[dict[str, str]]]:
    """A table for people for each stage, without its empty columns."""
    tables: dict[str, list[dict[str, str]]] = {}
    for arm in arms:
        tables.setdefault(arm["stage"], []).append(_readable(arm))
    for name, rows in tables.items():
        columns = dict.fromkeys(key for row in rows for key in row if row[key])
        order = [key for key in all_columns(rows) if key in columns]
        tables[name] = [{key: row.get(key, "") for key in order} for row in rows]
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

    seed = seed_kind(arm.get("secret_seed"))
    return {
        **arm["arm"],
        **arm["tuned"],
        "dev WER": score("dev_wer"),
        "test WER": score("test_wer"),
        "published": score("published_wer"),
        "ε": "" if arm["epsilon"] is None else rounded_up(arm["epsilon"]),
        "δ": "" if arm.get("delta") is None else delta_text(arm["delta"]),
        "noise seed": "" if arm["epsilon"] is None else seed,
        "ε scope": scope_kind(arm.get("epsilon_scope") or ""),
        "extrapolated ε": extrapolated(),
        "seeds": str(arm["seeds"]),
        **{key: str(arm[key] or "") for key in ("diverged", "unfinished")},
    }


def all_columns(rows: Sequence[Row]) -> list[str]:
    """Every key. Those that only some rows have are labels, which go before the scores."""
    return list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
