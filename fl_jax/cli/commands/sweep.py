"""Run a grid of experiments and tabulate it; the same command again resumes it."""

import argparse

from fl_jax.cli.terminal import print_table, show, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", nargs="?", help="a shipped name or a YAML file; none to list")
    parser.add_argument("overrides", nargs="*", default=[], metavar="[STAGE:]key=value")
    parser.add_argument("--list", action="store_true", help="only number its runs")
    parser.add_argument("--cell", type=int, metavar="N", help="take run N and what it needs")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.config.files import STUDIES, shipped_names
    from fl_jax.evaluation.reports.tables import by_stage
    from fl_jax.studies.cells import cells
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
    found = sweep(arguments.study, arguments.overrides, cell=arguments.cell)
    show(found["out"])
    for stage, rows in by_stage(found["arms"]).items():
        show("", stage)
        print_table(rows)
    show("", total_statement(found))
    if failures := found["failures"]:
        tell(f"fl-jax: {len(failures)} runs failed. The same command retries.")
    return 1 if failures else 0
