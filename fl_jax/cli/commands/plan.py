"""Choose a cohort, noise and mechanism for a target ε; or show ε for a noise level."""

import argparse
import datetime
import functools
import json
import math
from typing import Any

from rich.filesize import decimal

from fl_jax.cli.commands import options
from fl_jax.cli.commands.privacy import add_shared_arguments, count
from fl_jax.cli.terminal import print_table, show
from fl_jax.errors import UsageError
from fl_jax.privacy.accounting.mechanism import SAMPLINGS
from fl_jax.privacy.accounting.statement import delta_text, rounded_up, statements
from fl_jax.studies.planning.plan import USUAL_EXPERIMENT, plan

_NOTES = (
    "Noise left is the σ_DP of independent noise that does as much harm to the running sum. "
    "Chosen (>): the least cohort with at most 1.5 times the least noise, and correlated noise if "
    "it saves a tenth. Only training tells how many rounds a model needs; --rounds and "
    "--cohort-sizes change them. If your server cannot sample, --sampling separated weighs BLT."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", nargs="*", metavar="EXPERIMENT key=value", help=f"({USUAL_EXPERIMENT})")
    add("--data", metavar="DIR", help="the prepared corpus to plan for")
    add("--populations", "--population", type=count, nargs="+", metavar="K")
    add("--epsilon", type=float, help="the target")
    add("--sigma", type=float, help="σ_DP: show ε over deployments with this noise")
    add("--cohort-sizes", type=count, nargs="+", metavar="S")
    add("--plot", metavar="FILE", help="a PNG, PDF or SVG to write")
    add("--sampling", choices=SAMPLINGS, help="how the server can draw cohorts (poisson)")
    add_shared_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    flags = options(arguments)
    words = flags.pop("experiment")
    name, *others = [word for word in words if "=" not in word] or [None]
    if others:
        raise UsageError("A target is planned for one experiment. Write settings as key=value.")
    on_choices = None if arguments.json else functools.partial(_print_choices, arguments.epsilon)
    found = plan(name, [word for word in words if "=" in word], **flags, on_choices=on_choices)
    if arguments.json:
        show(json.dumps(found))
    elif "table" in found:
        _print_deployments(found, arguments.epsilon)
    else:
        _print_cost(found, has_corpus=not arguments.populations)


def _print_choices(target: float, found: dict[str, Any]) -> None:
    clients = f"{found['population'] - found['canaries']:,} speakers"
    clients += f" and {found['canaries']:,} canaries" if found["canaries"] else ""
    show(f"Ways to reach ε ≤ {target:g} with {clients}:", "")
    print_table([_row(choice, choice == found["chosen"]) for choice in found["choices"]])
    show("", _NOTES, "")


def _print_cost(found: dict[str, Any], *, has_corpus: bool) -> None:
    time = datetime.timedelta(seconds=math.ceil(found["seconds"]))
    speech = "" if has_corpus else ", for speakers like Common Voice's"
    show(
        _on_clipping(found["clipping"]),
        *statements(found["privacy"]),
        f"time: roughly {time} on {found['devices']} × {found['device_kind']}{speech}, "
        "without compiling and scoring",
        f"memory per device: {decimal(found['memory_bytes_per_device'])}, for the round itself",
        "",
        found["command"],
    )


def _on_clipping(advice: dict[str, Any] | None) -> str:
    if advice is None:
        return "clipping: not measured; that takes a starting model, --data and public speakers"
    rule = {"global": "global clipping", "dim": "per-layer clipping with dim budgets"}
    return (
        f"clipping: on the public speakers, the starting model's imbalance is "
        f"{advice['imbalance']:.2g}, so use {rule[advice['use']]}"
    )


def _row(choice: dict[str, Any], is_chosen: bool) -> dict[str, str]:
    return {
        "": ">" * is_chosen,
        "cohort": f"{choice['cohort_size']:,}",
        "rounds": f"{choice['rounds']:,}",
        "sampling": choice["sampling"],
        "noise": choice["noise"],
        "separation": f"{choice['separation']:,}",
        "z": rounded_up(choice["noise_multiplier"]),
        "noise left": f"{choice['noise_left']:.3g}",
        "client updates": f"{choice['cohort_size'] * choice['rounds']:,}",
    }


def _print_deployments(found: dict[str, Any], target: float | None) -> None:
    given = found["settings"]
    cells = {
        (x["population"], x["cohort_size"]): rounded_up(x["epsilon"])
        + "*" * (x["accountant"] != given["accountant"])
        for x in found["table"]
    }
    least = {x["cohort_size"]: f"{x['population']:,}" for x in found["smallest"]}
    show(
        f"ε at δ = {delta_text(given['delta'])} for σ_DP = {rounded_up(given['sigma'], 6)} and "
        f"{given['rounds']:,} rounds ({given['sampling']} sampling, "
        f"{found['table'][0]['adjacency']} adjacency, "
        f"{given['accountant'].upper()} accountant; * is RDP instead)"
    )
    if "caveat" in found:
        show(found["caveat"])
    rows = []
    for size in found["cohort_sizes"]:
        row = {"cohort size": f"{size:,}", "z": rounded_up(given["sigma"] * size)}
        row |= {f"K = {k:,}": cells.get((k, size), "") for k in found["populations"]}
        if target is not None:
            row[f"least K for ε ≤ {target:g}"] = least.get(size, "unreachable")
        rows.append(row)
    print_table(rows)
