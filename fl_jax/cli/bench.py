"""Time a private round."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", help="tiny, small, medium or paper")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.training.bench import bench

    result = bench(arguments.workload, arguments.overrides)
    line = (
        "{workload}: {seconds_per_round:.4g} s a round, {compile_seconds:.1f} s to compile; "
        "{parameters:,} parameters, {cohort_size:,} clients, {devices} × {device_kind}"
    )
    print(json.dumps(result) if arguments.json else line.format(**result))
