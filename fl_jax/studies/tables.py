"""A study's results: study.json, a CSV file of runs, and each arm's mean in CSV and LaTeX."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fl_jax.evaluation.reports.groups import DIVERGED_WER, Run, grouped
from fl_jax.evaluation.reports.tables import (
    EXTRAPOLATED,
    Row,
    all_columns,
    as_csv,
    by_stage,
    describe,
)
from fl_jax.privacy.accounting.statement import all_secret, with_choice
from fl_jax.runs.files import write_json, write_whole
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.own_files import is_study_folder, refuse_to_replace
from fl_jax.runs.scored_data import ScoredData
from fl_jax.speech.scores.speaker_errors import SpeakerErrors, mean_errors, paired
from fl_jax.studies.cells import Cell, Stamp, cells, stamp
from fl_jax.studies.cells import arms as each_arm
from fl_jax.studies.study import MOST_RUNS, Study

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "ε": r"$\varepsilon$"}
    | {"δ": r"$\delta$", "μ": r"$\mu$"}
)
_FILES = ("study.json", "runs.csv", "results.csv", "results.tex")
_SCORES = ("dev_wer", "test_wer", "test_cer")
_SPENT = ("epsilon", "delta", "mu", "own_epsilon")
_DATA = ("dev_scored_on", "test_scored_on")
_DIFFERENCE = ("paired_with", "paired_difference", "paired_low", "paired_high")

_Baselines = dict[ScoredData, tuple[str, SpeakerErrors]]


class _Finished(NamedTuple):
    privacy: dict[str, Any]
    dev_data: ScoredData | None
    test_data: ScoredData
    errors: SpeakerErrors | None


def write(study: Study, total: dict[str, Any]) -> dict[str, Any]:
    best = {cell.arm_name: cell.best_trial() for cell in each_arm(study)}
    runs = [_run(cell, best[cell.arm_name]) for cell in cells(study)]
    arms = []
    for name, of_stage in grouped(runs, lambda run: run["stage"]).items():
        baselines: _Baselines = {}
        for own in grouped(of_stage, lambda run: describe(run["arm"])).values():
            published_wer = study.stages[name].published_wer(own[0]["arm"])
            arms.append(_arm(own, published_wer) | _difference(study, own, baselines))
    content = {"study": study.name, "out": str(study.out), **total, "arms": arms, "runs": runs}
    content = write_json(study.out / "study.json", content)  # First: it marks the rest as ours.
    write_whole(study.out / "runs.csv", _csv(runs))
    write_whole(study.out / "results.csv", _csv(arms))
    write_whole(study.out / "results.tex", "\n".join(map(_latex, by_stage(arms).values())))
    return content


def require_free(out: Path) -> None:
    """Refuses a folder in which the tables would replace a user's files."""
    present = [out / name for name in _FILES if (out / name).exists()]
    refuse_to_replace(() if is_study_folder(out) else present)


def _run(cell: Cell, best: Cell | None) -> Row:
    cell = cell.settled_by(best) or cell
    outcome = cell.outcome() if cell.candidate is not None else None
    row: Row = {
        "stage": cell.stage_name,
        "arm": cell.arm,
        "tuned": cell.candidate or {},
        "seed": cell.seed,
        "chosen": bool(best and best.candidate == cell.candidate),
        "status": "unfinished",
        **dict.fromkeys((*_SCORES, *_SPENT, *EXTRAPOLATED)),
        **dict.fromkeys(("folder", "secret_seed", "epsilon_scope", *_DATA)),
    }
    if not outcome:
        return row
    finished = _finished(cell.study, cell.folder)
    lost = {"wer": DIVERGED_WER, "cer": DIVERGED_WER}
    summary = outcome.summary or {"test": lost, "dev": lost if finished.dev_data else {}}
    privacy = with_choice(finished.privacy) if row["chosen"] else finished.privacy
    privacy = privacy | {"own_epsilon": finished.privacy["epsilon"]}
    # Test scores of the points that dev turned down would only tempt a choice on test.
    test = summary["test"] if row["chosen"] else {}
    return row | {
        "status": "diverged" if outcome.diverged else "finished",
        "dev_wer": summary.get("dev", {}).get("wer"),
        "test_wer": test.get("wer"),
        "test_cer": test.get("cer"),
        **{key: privacy[key] for key in _SPENT},
        **{column: privacy.get("extrapolated", {}).get(k) for column, k in EXTRAPOLATED.items()},
        "folder": cell.folder.relative_to(cell.study.out).as_posix(),
        "secret_seed": privacy.get("secret_seed"),
        "epsilon_scope": "; ".join(privacy.get("scope", ())) or None,
        "dev_scored_on": str(finished.dev_data) if finished.dev_data else None,
        "test_scored_on": str(finished.test_data),
    }


def _finished(study: Study, run: Path) -> _Finished:
    # With no summary, nothing shows that it is still the same run.
    return _read(run, stamp(study, run)) if RunFolder(run).summary.exists() else _read_now(run)


@functools.lru_cache(MOST_RUNS)
def _read(path: Path, stamp: Stamp) -> _Finished:
    return _read_now(path)


def _read_now(path: Path) -> _Finished:
    """ε is from the run's ledger."""
    run = Run(path)
    privacy = run.spent.summary(run.recorded.extrapolate)
    errors = run.transcripts.speaker_errors if run.transcripts else None
    return _Finished(privacy, run.dev_data, run.test_data, errors)


def _difference(study: Study, runs: Sequence[Row], baselines: _Baselines) -> Row:
    """Against the stage's first arm on the same speech. To pick the best would choose on test."""
    folders = [study.out / run["folder"] for run in runs if run["chosen"] and run["folder"]]
    name, finished = describe(runs[0]["arm"]), [_finished(study, folder) for folder in folders]
    stopped = sum(not RunFolder(folder).summary.exists() for folder in folders)
    if name and (own := mean_errors([x.errors for x in finished if x.errors], stopped)):
        first, baseline = baselines.setdefault(finished[0].test_data, (name, own))
        if baseline.is_paired_with(own):
            found = paired(baseline, own)
            values = (first, found["difference"], *(found["interval"] or (None, None)))
            return dict(zip(_DIFFERENCE, values, strict=True))
    return dict.fromkeys(_DIFFERENCE)


def _arm(runs: Sequence[Row], published_wer: float | None) -> Row:
    """A diverged run counts too, or the mean would be that of the survivors."""
    counted = [run for run in runs if run["chosen"] and run["status"] != "unfinished"]
    row: Row = {key: runs[0][key] for key in ("stage", "arm")} | {
        "tuned": counted[0]["tuned"] if counted else {},
        "seeds": len(counted),
        "diverged": sum(run["status"] == "diverged" for run in counted),
        "unfinished": sum(run["status"] == "unfinished" for run in runs),
    }
    for key in _SCORES:
        values = [run[key] for run in counted if run[key] is not None]
        row[key] = statistics.mean(values) if values else None
        row[f"{key}_std"] = statistics.stdev(values) if len(values) > 1 else None
    for key in (*_SPENT, *EXTRAPOLATED):
        values = [run[key] for run in counted]
        row[key] = max(values) if values and None not in values else None
    secret = None if row["epsilon"] is None else all_secret(run["secret_seed"] for run in counted)
    scope = next((run["epsilon_scope"] for run in counted if run["epsilon_scope"]), None)
    row |= {"published_wer": published_wer, "secret_seed": secret, "epsilon_scope": scope}
    return row | {key: counted[0][key] if counted else None for key in _DATA}


def _csv(rows: Sequence[Row]) -> bytes:
    labels = [{"stage": row["stage"], **row["arm"], **row["tuned"]} for row in rows]
    rest = [key for key in rows[0] if key not in ("stage", "arm", "tuned")]
    names = all_columns(labels)
    both = zip(labels, rows, strict=True)
    header = names + ["gdp_mu" if key == "mu" else key for key in rest]  # An axis may be FedProx's.
    return as_csv(header, ([*map(own.get, names), *map(row.get, rest)] for own, row in both))


def _latex(rows: Sequence[dict[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    # The braces keep a leading [ or * from joining the line break before it.
    header, *body = (
        "{}" + " & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in lines
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
