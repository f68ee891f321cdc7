"""Write a run's model as a folder to publish, with its ε and a model card."""

import argparse

from fl_jax.cli.commands import options
from fl_jax.cli.terminal import show
from fl_jax.privacy.accounting.statement import statement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a run folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--allow-worse", action="store_true", help="even if it is worse on dev than its start"
    )
    parser.add_argument("--adapter", action="store_true", help="only its LoRA adapter, for PEFT")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.evaluation.publishing import export

    show(arguments.out, statement(export(**options(arguments))))
