"""Try to tell from a run's model who took part in its training."""

import argparse
import json

from fl_jax.cli.terminal import show
from fl_jax.privacy.accounting.statement import statement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a run folder; best one trained with canaries.speakers=100")
    parser.add_argument("--export", metavar="DIR", help="attack this export of the run")
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.evaluation.leakage.attack import attack
    from fl_jax.evaluation.reports.attacks import findings

    found = attack(arguments.run, export=arguments.export)
    if arguments.json:
        show(json.dumps(found))
    else:
        show(f"claimed: {statement(found['claim'])}", *findings(found, found["claim"]["epsilon"]))
    return int(found["refuted"])
