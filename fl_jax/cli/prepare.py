"""Turn a corpus into a prepared folder."""

import argparse
from pathlib import Path

from fl_jax.data_prep.prepare import KINDS, prepare
from fl_jax.training.progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--source", type=Path, help="the corpus as its publisher ships it")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--speakers", type=int, help="synthetic: training speakers (10,000)")
    parser.add_argument("--seed", type=int, help="synthetic: the synthesiser's seed (0)")


def main(arguments: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    with progress_bar("clips") as update:
        report = prepare(progress=update, **given)
    speech = "synthetic " if report["synthetic"] else ""
    for name, split in report["splits"].items():
        print(
            f"{name}: {split['utterances']:,} {speech}utterances, {split['speakers']:,} speakers, "
            f"{split['hours']:.2f} h"
        )
    if report["skipped"]:
        print(f"{len(report['skipped']):,} clips skipped: see {arguments.out / 'report.json'}")
