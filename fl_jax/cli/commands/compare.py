"""Compare two models on one split: the difference in WER, with its interval over speakers."""

import argparse
import json

from fl_jax.cli.commands import options
from fl_jax.cli.commands.evaluate import MODEL, add_split_arguments
from fl_jax.cli.terminal import ROWS_ON_SCREEN, print_table, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="MODEL", help=MODEL)
    parser.add_argument(
        "second", metavar="MODEL", help="another; its WER less the first's is shown"
    )
    add_split_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.evaluation.evaluate import compare
    from fl_jax.evaluation.reports.tables import SMALL_NOTE, paired_row, verdict
    from fl_jax.runs.scored_data import ScoredData

    found = compare(**options(arguments))
    if arguments.json:
        show(json.dumps(found))
        return
    speech = ", which is synthetic" if found["synthetic"] else ""
    show(f"WER in % on {ScoredData.named_in(found)}{speech}")
    show(f"first: {arguments.first}", f"second: {arguments.second}", "")
    parts = {"all": found, "each one's worst tenth": found["worst_decile"]}
    parts |= {f"{arguments.by}: {label}": own for label, own in found.get("groups", {}).items()}
    rows = [{"": name} | paired_row(own, "first", "second") for name, own in parts.items()]
    print_table(rows + rows[:1] if len(rows) > ROWS_ON_SCREEN else rows)
    if any(own["small"] for own in parts.values()):
        show(SMALL_NOTE)
    show("", f"{verdict(found)} The interval covers other speakers, but not other seeds.")
