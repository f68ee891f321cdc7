"""Train and test an experiment; the same command again resumes it."""

import argparse
import datetime
import json
from typing import Any

from rich.filesize import decimal

from fl_jax.checks import require_count
from fl_jax.cli.terminal import show
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting.statement import statements
from fl_jax.progress import working_on

_MOST_PLANNED = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", nargs="?", help="a shipped name or a YAML file; none to list")
    add("overrides", nargs="*", default=[], metavar="key=value")
    add("--dry-run", action="store_true", help="only show its cost and its ε")
    add("--devices-planned", type=int, metavar="N", help="with --dry-run: plan for N devices")
    add(
        "--for",
        dest="hardware",
        choices=["h100"],
        type=str.lower,
        help="with --dry-run: compile for that GPU, without having one",
    )
    add("--json", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.config.files import shipped_names

    if arguments.devices_planned is not None:
        if not arguments.dry_run:
            raise UsageError("--devices-planned needs --dry-run. A real run takes devices=N.")
        with users_mistake():
            require_count("--devices-planned", arguments.devices_planned, most=_MOST_PLANNED)
    if arguments.hardware and not arguments.dry_run:
        raise UsageError("--for needs --dry-run. A real run uses the devices that it finds.")
    if arguments.experiment is None:
        show(*shipped_names())
        return
    with working_on("starting"):
        from fl_jax.execution.processes import is_writer
        from fl_jax.training.dry_run.costs import dry_run
        from fl_jax.training.run import run

    setting = (arguments.experiment, arguments.overrides)
    if arguments.dry_run:
        found = dry_run(*setting, arguments.devices_planned, for_h100=arguments.hardware == "h100")
    else:
        found = run(*setting)
    if is_writer() and arguments.json:
        show(json.dumps(found))
    elif is_writer():
        describe = _costs if arguments.dry_run else _results
        show(*describe(found), *statements(found["privacy"]))


def _results(summary: dict[str, Any]) -> list[str]:
    from fl_jax.runs.scored_data import ScoredData
    from fl_jax.speech.scores.speaker_errors import change_text

    test, speech = summary["test"], " on synthetic speech" if summary["synthetic"] else ""
    rates = f"test WER {test['wer']:.1f}%, CER {test['cer']:.1f}%{speech}"
    changes = (
        f"Since the start, WER on {role} went {change_text(start['change'])}"
        for role, start in summary.get("start", {}).items()
    )
    return [summary["out"], f"{rates}: {ScoredData.named_in(test)}", *changes]


def _costs(found: dict[str, Any]) -> list[str]:
    from fl_jax.training.preflight import NoiseAgainstSignal

    noise = found["noise_against_signal"]
    time = datetime.timedelta(seconds=round(found["seconds"]))
    verdict = {None: "", True: ", which fits", False: ", which does not fit"}[found["fits"]]
    least = found["least_devices_per_client"]
    enough = f"; the least that fits is {least}" if least else ""
    return [
        f"parameters: {found['parameters']:,}",
        f"trained: {found['trained_parameters']:,}",
        f"memory per device: {decimal(found['memory_bytes_per_device'])}{verdict}",
        f"devices per client: {found['devices_per_client']}{enough}",
        f"operations per round: {found['operations_per_round']:.3g}",
        f"sent per client and round: {decimal(found['bytes_per_client'])}",
        f"disk for checkpoints: {decimal(found['disk_bytes'])}",
        f"time: roughly {time} on {found['devices_planned']} × {found['device_kind']}",
        f"devices busy: {found['device_busy'] or 0:.0%}, with {found['padding_share']:.0%} padding",
        f"operations that no utterance needs: {found['wasted_share']:.0%}",
        *found["advice"],
        *([str(NoiseAgainstSignal(**noise))] if noise else []),
    ]
