"""A study's results: study.json, a CSV file of runs, and each arm's mean in CSV and LaTeX."""

import csv
import functools
import io
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.privacy.statement import all_secret
from fl_jax.reports.tables import EXTRAPOLATED, Row, all_columns, by_stage
from fl_jax.runs.files import read_lines, write_json, write_whole
from fl_jax.runs.folder import RunFolder
from fl_jax.studies.cells import Cell, cells
from fl_jax.studies.study import MOST_RUNS, Study
from fl_jax.training.accounts import privacy_summary
from fl_jax.training.stored_run import StoredRun

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "ε": r"$\varepsilon$"}
    | {"δ": r"$\delta$"}
)
_OWN = ("epsilon", "delta")


def write(study: Study) -> dict[str, Any]:
    runs = [_run(each.settled() or each) for each in cells(study)]
    arms = [
        _arm(
            [run for run in runs if (run["stage"], run["arm"]) == (name, arm)],
            stage.published_wer(arm),
        )
        for name, stage in study.stages.items()
        for arm in stage.arms()
    ]
    # With a byte-order mark, a spreadsheet reads UTF-8 as such.
    write_whole(study.out / "runs.csv", _csv(runs).encode("utf-8-sig"))
    write_whole(study.out / "results.csv", _csv(arms).encode("utf-8-sig"))
    write_whole(study.out / "results.tex", "\n".join(map(_latex, by_stage(arms).values())))
    content = {"study": study.name, "out": str(study.out), "arms": arms, "runs": runs}
    return write_json(study.out / "study.json", content)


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
        **dict.fromkeys(("dev_wer", "test_wer", "test_cer", *_OWN, *EXTRAPOLATED)),
        "folder": None,
        "secret_seed": None,
        "epsilon_scope": None,
    }
    if not summary:
        return row
    folder = RunFolder(cell.folder)
    diverged = any(line["loss"] is None for line in read_lines(folder.metrics, "loss")[-1:])
    privacy = _privacy(folder.path.resolve(), folder.summary.stat().st_mtime_ns)
    # Test scores of the points that dev turned down would only tempt a choice on test.
    test = summary["test"] if row["chosen"] else {}
    return row | {
        "status": "diverged" if diverged else "finished",
        "dev_wer": summary.get("dev", {}).get("wer"),
        "test_wer": test.get("wer"),
        "test_cer": test.get("cer"),
        **{key: privacy[key] for key in _OWN},
        **{column: privacy.get("extrapolated", {}).get(k) for column, k in EXTRAPOLATED.items()},
        "folder": cell.folder.relative_to(cell.study.out).as_posix(),
        "secret_seed": privacy.get("secret_seed"),
        "epsilon_scope": "; ".join(privacy.get("scope", ())) or None,
    }


@functools.lru_cache(MOST_RUNS)
def _privacy(run: Path, written: int) -> dict[str, Any]:
    """From the run's ledger. An answer stands until its summary is `written` again."""
    stored = StoredRun(run)
    return privacy_summary(stored.ledger, stored.recorded.extrapolate)


def _arm(runs: Sequence[Row], published_wer: float | None) -> Row:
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
    for key in (*_OWN, *EXTRAPOLATED):
        values = [run[key] for run in counted]
        row[key] = max(values) if values and None not in values else None
    secret = None if row["epsilon"] is None else all_secret(run["secret_seed"] for run in counted)
    scope = next((run["epsilon_scope"] for run in counted if run["epsilon_scope"]), None)
    return row | {"published_wer": published_wer, "secret_seed": secret, "epsilon_scope": scope}


def _csv(rows: Sequence[Row]) -> str:
    labels = [{"stage": row["stage"], **row["arm"], **row["tuned"]} for row in rows]
    rest = [key for key in rows[0] if key not in ("stage", "arm", "tuned")]
    names = all_columns(labels)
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
