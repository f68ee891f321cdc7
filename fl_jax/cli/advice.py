"""The side of `fl-jax plan` that begins from a target ε."""

import argparse
import datetime
import json
import math
from typing import Any

from rich.filesize import decimal

from fl_jax.cli.terminal import print_table, show
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting.statement import rounded_up, statements

USUAL_EXPERIMENT = "lamb_perlayer"

_NOTES = (
    "Noise left is the σ_DP of independent noise that does as much harm to the running sum. "
    "Chosen (>): the least cohort with at most 1.5 times the least noise, and correlated noise if "
    "it saves a tenth. Only training tells how many rounds a model needs; --rounds and "
    "--cohort-sizes change them. If your server cannot sample, --sampling separated weighs BLT."
)


def print_advice(arguments: argparse.Namespace) -> None:
    from fl_jax.studies.planning.advice import advise
    from fl_jax.studies.study import as_override

    names = [word for word in arguments.experiment if "=" not in word]
    flags = {
        "data": arguments.data,
        "rounds": arguments.rounds,
        "sampling": arguments.sampling,
        "privacy.delta": arguments.delta,
        "privacy.accountant": arguments.accountant,
    }
    overrides = [word for word in arguments.experiment if "=" in word]
    overrides += [as_override(key, value) for key, value in flags.items() if value is not None]
    populations = arguments.populations or []
    has_data = any(x.startswith("data=") for x in overrides)
    if (
        arguments.epsilon is None
        or len(populations) + has_data > 1
        or not (names or populations or has_data)
    ):
        raise UsageError(
            "Give --epsilon, with either --data DIR or one --population K.\n"
            "For ε at a given noise, give --sigma, --rounds and --delta, or --run."
        )
    if len(names) > 1 or arguments.plot:
        raise UsageError(
            "A target is planned for one experiment. --plot goes with --sigma or --run."
        )
    if min(populations, default=1) < 1:
        raise UsageError("--population must be 1 or more.")
    with users_mistake():
        found = advise(
            names[0] if names else USUAL_EXPERIMENT,
            overrides,
            epsilon=arguments.epsilon,
            population=populations[0] if populations else None,
            cohort_sizes=arguments.cohort_sizes or (),
        )
    if arguments.json:
        show(json.dumps(found))
        return
    clients = f"{found['population'] - found['canaries']:,} speakers"
    clients += f" and {found['canaries']:,} canaries" if found["canaries"] else ""
    show(f"Ways to reach ε ≤ {arguments.epsilon:g} with {clients}:", "")
    print_table([_row(choice, choice == found["chosen"]) for choice in found["choices"]])
    time = datetime.timedelta(seconds=math.ceil(found["seconds"]))
    speech = ", for speakers like Common Voice's" if populations else ""
    show(
        "",
        _NOTES,
        "",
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
