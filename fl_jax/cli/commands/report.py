"""Write one HTML page, and its figures, for runs or a study."""

import argparse

from fl_jax.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run or a study")
    parser.add_argument("--out", metavar="DIR", help="default: that folder, or runs/report")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.evaluation.reports.page import report

    show(str(report(arguments.runs, arguments.out)))
