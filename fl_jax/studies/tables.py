"""A study's results: study.json, a CSV file of runs, and each arm's mean in CSV and LaTeX."""

import csv
import io
import statistics
from collections.abc import Sequence
from typing import Any

from fl_jax.privacy.statement import rounded_up
from fl_jax.runs.folder import RunFolder, read_lines, write_json, write_whole
from fl_jax.studies.cells import Cell, cells
from fl_jax.studies.study import Study

Row = dict[str, Any]

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "ε": r"$\varepsilon$"}
    | {"δ": r"$\delta$"}
)
_OWN = ("epsilon", "delta")
_EXTRAPOLATED = {f"extrapolated_{key}": key for key in (*_OWN, "population", "cohort_size")}


def write(study: Study) -> dict[str, Any]:
    runs = [_run(each.settled() or each) for each in cells(study)]
    arms = [
        _arm([run for run in runs if (run["stage"], run["arm"]) == (name, arm)])
        | {"published_wer": stage.published_wer(arm)}
        for name, stage in study.stages.items()
        for arm in stage.arms()
    ]
    # With a byte-order mark, a spreadsheet reads UTF-8 as such.
    write_whole(study.out / "runs.csv", _csv(runs).encode("utf-8-sig"))
    write_whole(study.out / "results.csv", _csv(arms).encode("utf-8-sig"))
    write_whole(study.out / "results.tex", "\n".join(map(_latex, by_stage(arms).values())))
    content = {"study": study.name, "out": str(study.out), "arms": arms, "runs": runs}
    return write_json(study.out / "study.json", content)


def by_stage(arms: Sequence[Row]) -> dict[str, list[dict[str, str]]]:
    """A table for people for each stage, without its empty columns."""
    tables: dict[str, list[dict[str, str]]] = {}
    for arm in arms:
        tables.setdefault(arm["stage"], []).append(_readable(arm))
    for name, rows in tables.items():
        columns = dict.fromkeys(key for row in rows for key in row if row[key])
        order = [key for key in _columns(rows) if key in columns]
        tables[name] = [{key: row.get(key, "") for key in order} for row in rows]
    return tables


def _run(cell: Cell) -> Row:
    summary = cell.summary() if cell.candidate is not None else None
    best = cell.best_trial()
    row: Row = {
        "stage": cell.stage_name,
        "arm": cell.arm,
        "tuned": cell.candidate or {},
        "seed": cell.seed,
        "chosen": bool(best and best.candidate == cell.candidate),
        "status": "unfinished",
        **dict.fromkeys(("dev_wer", "test_wer", "test_cer", *_OWN, *_EXTRAPOLATED)),
        "folder": summary and cell.folder.relative_to(cell.study.out).as_posix(),
    }
    if not summary:
        return row
    diverged = read_lines(RunFolder(cell.folder).metrics)[-1]["loss"] is None
    # Test scores of the points that dev turned down would only tempt a choice on test.
    test, privacy = summary["test"] if row["chosen"] else {}, summary["privacy"]
    return row | {
        "status": "diverged" if diverged else "finished",
        "dev_wer": summary.get("dev", {}).get("wer"),
        "test_wer": test.get("wer"),
        "test_cer": test.get("cer"),
        **{key: privacy[key] for key in _OWN},
        **{column: privacy.get("extrapolated", {}).get(k) for column, k in _EXTRAPOLATED.items()},
    }


def _arm(runs: Sequence[Row]) -> Row:
    """A diverged run counts, with the WER that it has."""
    counted = [run for run in runs if run["chosen"] and run["status"] != "unfinished"]
    row: Row = {key: runs[0][key] for key in ("stage", "arm")} | {
        "tuned": counted[0]["tuned"] if counted else {},
        "seeds": len(counted),
        "diverged": sum(run["status"] == "diverged" for run in counted),
        "unfinished": sum(run["status"] == "unfinished" for run in runs),
    }
    for key in ("dev_wer", "test_wer", "test_cer"):
        values = [run[key] for run in counted if run[key] is not None]
        row[key] = statistics.mean(values) if values else None
        row[f"{key}_std"] = statistics.stdev(values) if len(values) > 1 else None
    for key in (*_OWN, *_EXTRAPOLATED):
        values = [run[key] for run in counted]
        row[key] = max(values) if values and None not in values else None
    return row


def _readable(arm: Row) -> dict[str, str]:
    def score(key: str) -> str:
        values = (arm.get(key), arm.get(f"{key}_std"))
        return " ± ".join(f"{value:.1f}" for value in values if value is not None)

    def extrapolated() -> str:
        epsilon, delta, clients, cohort = (arm.get(column) for column in _EXTRAPOLATED)
        if epsilon is None:
            return ""
        return f"{rounded_up(epsilon)} at δ = {delta:g}, for {cohort:,} of {clients:,} clients"

    return {
        **arm["arm"],
        **arm["tuned"],
        "dev WER": score("dev_wer"),
        "test WER": score("test_wer"),
        "published": score("published_wer"),
        "ε": "" if arm["epsilon"] is None else rounded_up(arm["epsilon"]),
        "δ": "" if arm.get("delta") is None else f"{arm['delta']:g}",
        "extrapolated ε": extrapolated(),
        "seeds": str(arm["seeds"]),
        **{key: str(arm[key] or "") for key in ("diverged", "unfinished")},
    }


def _columns(rows: Sequence[Row]) -> list[str]:
    """Every key. Those that only some rows have are labels, which go before the scores."""
    return list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))


def _csv(rows: Sequence[Row]) -> str:
    labels = [{"stage": row["stage"], **row["arm"], **row["tuned"]} for row in rows]
    rest = [key for key in rows[0] if key not in ("stage", "arm", "tuned")]
    names = _columns(labels)
    text = io.StringIO()
    csv.writer(text).writerow(map(_inert, names + rest))
    for own, row in zip(labels, rows, strict=True):
        csv.writer(text).writerow(map(_inert, [*map(own.get, names), *map(row.get, rest)]))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _latex(rows: Sequence[dict[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    # The braces keep a leading [ or * from joining the line break before it.
    header, *body = (
        "{}" + " & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in lines
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
