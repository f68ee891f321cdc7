"""Check this machine's devices against a plain round on the CPU."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from fl_jax.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.training.doctor.examination import examine

    found = examine()
    show(*([json.dumps(found)] if arguments.json else _lines(found)))
    return 0 if found["passed"] else 1


def _lines(found: dict[str, Any]) -> Iterator[str]:
    for check in found["checks"]:
        outcome = (
            check.get("failure") or f"off by {check['error']:.1e}, of {check['limit']:g} allowed"
        )
        yield f"{'ok' if check['passed'] else 'FAILED':6} {check['name']}: {outcome}"
    for dtype, rate in found["operations_per_second"].items():
        yield f"matrix products in {dtype}: " + (f"{rate / 1e12:.3g} TFLOP/s" if rate else "failed")
    yield ""
    yield "For a bug report, paste these lines and those above:"
    if "devices" in found:
        memory = found["memory_bytes_per_device"]
        each = f", {decimal(memory)} each" if memory else ""
        yield f"{found['devices']} × {found['device_kind']}{each}; backend {found['backend']}"
    yield f"{found['cores']} cores; {found['system']}"
    versions = {"Python": found["python"], **found["packages"]}
    yield ", ".join(f"{name} {version}" for name, version in versions.items())
    yield from (f"{name}={value}" for name, value in found["variables"].items())
