"""Run a grid of experiments and tabulate it; the same command again resumes it."""

import argparse
import datetime
from typing import Any

from fl_jax.cli.terminal import print_table, show, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", nargs="?", help="a shipped name or a YAML file; none to list")
    parser.add_argument("overrides", nargs="*", default=[], metavar="[STAGE:]key=value")
    parser.add_argument("--list", action="store_true", help="only number its runs")
    parser.add_argument("--cell", type=int, metavar="N", help="take run N and what it needs")
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="N runs at a time, on devices of their own"
    )
    parser.add_argument("--dry-run", action="store_true", help="only show its runs, ε and time")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.config.files import STUDIES, shipped_names
    from fl_jax.evaluation.reports.tables import by_stage
    from fl_jax.execution.processes import has_peers, is_writer
    from fl_jax.studies.cells import cells
    from fl_jax.studies.forecast import forecast
    from fl_jax.studies.study import load_study
    from fl_jax.studies.sweep import sweep
    from fl_jax.studies.total import total_statement

    if arguments.study is None:
        show(*shipped_names(STUDIES))
        return 0
    if arguments.list:
        for number, cell in enumerate(cells(load_study(arguments.study, arguments.overrides))):
            show(f"{number} {cell}")
        return 0
    options = {"cell": arguments.cell, "jobs": arguments.jobs}
    if arguments.dry_run:
        found = forecast(load_study(arguments.study, arguments.overrides), **options)
        print_table([_planned(row) for row in found["runs"]])
        runs = f"{sum(row['runs'] for row in found['runs']):,g} runs, {arguments.jobs} at a time"
        show("", f"time: roughly {_time(found['seconds'])} for {runs}", total_statement(found))
        return 0
    found = sweep(arguments.study, arguments.overrides, **options)
    if has_peers() and not is_writer():
        return 1 if found["failures"] else 0
    show(found["out"])
    for stage, rows in by_stage(found["arms"]).items():
        show("", stage)
        print_table(rows)
    show("", total_statement(found))
    if failures := found["failures"]:
        tell(f"fl-jax: {len(failures)} runs failed. The same command retries.")
    return 1 if failures else 0


def _planned(row: dict[str, Any]) -> dict[str, str]:
    from fl_jax.privacy.accounting.caveats import scope_kind
    from fl_jax.privacy.accounting.statement import delta_text, rounded_up, seed_kind

    search = f" ({row['runs']:g} trials on average)" if row["runs"] != 1 else ""
    epsilons = {"ε": row["epsilon"], "own ε": row["own_epsilon"]}
    is_private = row["own_epsilon"] is not None
    return {
        "run": f"{row['cell']} {row['name']}{search}",
        "time": "done" if row["status"] == "finished" else _time(row["seconds"]),
        **{name: "none" if x is None else rounded_up(x) for name, x in epsilons.items()},
        "δ": delta_text(row["delta"]) if is_private else "",
        "noise seed": seed_kind(row["secret_seed"]) if is_private else "",
        "ε scope": scope_kind("; ".join(row["scope"])) if is_private else "",
    }


def _time(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
