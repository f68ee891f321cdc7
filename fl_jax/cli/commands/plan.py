"""Choose a cohort, noise and mechanism for a target ε; or show ε for a noise level."""

import argparse
import datetime
import json
import math
from typing import Any

from rich.filesize import decimal

from fl_jax.cli.commands.privacy import CAVEAT, add_shared_arguments, count, settings
from fl_jax.cli.terminal import print_table, show
from fl_jax.errors import UsageError, users_mistake
from fl_jax.paths import local_path
from fl_jax.privacy.accounting.mechanism import SAMPLINGS, warn_of_large_delta
from fl_jax.privacy.accounting.statement import delta_text, rounded_up, statements

_USUAL_EXPERIMENT = "lamb_perlayer"
_NOTES = (
    "Noise left is the σ_DP of independent noise that does as much harm to the running sum. "
    "Chosen (>): the least cohort with at most 1.5 times the least noise, and correlated noise if "
    "it saves a tenth. Only training tells how many rounds a model needs; --rounds and "
    "--cohort-sizes change them. If your server cannot sample, --sampling separated weighs BLT."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", nargs="*", metavar="EXPERIMENT key=value", help=f"({_USUAL_EXPERIMENT})")
    add("--data", metavar="DIR", help="the prepared corpus to plan for")
    add("--populations", "--population", type=count, nargs="+", metavar="K")
    add("--epsilon", type=float, help="the target")
    add("--sigma", type=float, help="σ_DP: show ε over deployments with this noise")
    add("--cohort-sizes", type=count, nargs="+", metavar="S")
    add("--plot", metavar="FILE", help="a PNG, PDF or SVG to write")
    add("--sampling", choices=SAMPLINGS, help="how the server can draw cohorts (poisson)")
    add_shared_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    if arguments.sigma is None and arguments.run is None:
        _print_advice(arguments)
    elif arguments.data or arguments.experiment:
        raise UsageError("An experiment or --data goes with --epsilon, and not --sigma or --run.")
    else:
        _print_deployments(arguments)


def _print_advice(arguments: argparse.Namespace) -> None:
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
            names[0] if names else _USUAL_EXPERIMENT,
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


def _print_deployments(arguments: argparse.Namespace) -> None:
    from fl_jax.studies.planning.deployments import Deployments, plot, records, require_free

    given, target = settings(arguments, ("sigma", "rounds", "delta")), arguments.epsilon
    if given.pop("noise", "independent") != "independent":
        raise UsageError(
            "This plans for independent noise, and the run's is another. Ask `fl-jax privacy "
            "--run` about another --population and --cohort-size."
        )
    if given.pop("separation", 1) > 1 or given.get("sampling") == "separated":
        raise UsageError("This plans for cohorts with no separation. Add --sampling poisson.")
    with users_mistake():
        if figure := arguments.plot and local_path(arguments.plot):
            require_free(figure)
        deployments = Deployments(**given)
        sizes = arguments.cohort_sizes or deployments.usual_cohort_sizes()
        populations = arguments.populations or deployments.usual_populations()
        table = deployments.table(populations, sizes)
        if not table:
            raise UsageError("Every cohort size exceeds every population.")
        least = (
            {} if target is None else {s: deployments.smallest_population(s, target) for s in sizes}
        )
        if figure:
            plot(deployments, table, target, figure, CAVEAT if arguments.run else None)
    reached = {(found[0], size): found[1] for size, found in least.items() if found}
    warn_of_large_delta(deployments.delta, max(population for population, _ in table | reached))
    if arguments.json:
        caveat = {"caveat": CAVEAT} if arguments.run else {}
        show(json.dumps({"table": records(table), "smallest": records(reached)} | caveat))
        return

    def cell(guarantee: Any) -> str:
        mark = "*" * (guarantee.accountant != deployments.accountant)
        return rounded_up(guarantee.epsilon) + mark

    adjacency = next(iter(table.values())).adjacency
    show(
        f"ε at δ = {delta_text(deployments.delta)} for "
        f"σ_DP = {rounded_up(deployments.sigma, 6)} and "
        f"{deployments.rounds:,} rounds ({deployments.sampling} sampling, {adjacency} adjacency, "
        f"{deployments.accountant.upper()} accountant; * is RDP instead)"
    )
    if arguments.run:
        show(CAVEAT)
    rows = []
    for size in sizes:
        row = {"cohort size": f"{size:,}", "z": rounded_up(deployments.sigma * size)}
        row |= {
            f"K = {k:,}": cell(table[k, size]) if (k, size) in table else "" for k in populations
        }
        if target is not None:
            found = least[size]
            row[f"least K for ε ≤ {target:g}"] = f"{found[0]:,}" if found else "unreachable"
        rows.append(row)
    print_table(rows)
