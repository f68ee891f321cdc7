"""Time a private round."""

import argparse
import json

from fl_jax.cli.terminal import show

_LINE = (
    "{workload}: {seconds_per_round:.4g} s a round of {cohort_size:,} clients on {devices} × "
    "{device_kind}, {share_of_limit:.0%} of the limit"
)
_ALONE = "; {parameters:,} parameters, {compile_seconds:.1f} s to compile"
_SWEPT = "; {speed_up:.1f} × a plain loop, scaling efficiency {scaling_efficiency:.0%}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workload",
        help="sentences, tiny, small, medium, ragged, pretrained, parakeet, paper, cnn or fedsgd",
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--sweep", action="store_true", help="over cohort size and device count")
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.training.bench.timing import bench, sweep

    setting = (arguments.workload, arguments.overrides)
    line = _LINE + (_SWEPT if arguments.sweep else _ALONE)
    for result in sweep(*setting) if arguments.sweep else [bench(*setting)]:
        show(json.dumps(result) if arguments.json else line.format(**result))
