"""Choose a cohort, noise and mechanism for a target ε; or show ε for a noise level."""

import argparse
import json
from typing import Any

from fl_jax.cli.advice import USUAL_EXPERIMENT, print_advice
from fl_jax.cli.commands.privacy import CAVEAT, add_shared_arguments, count, settings
from fl_jax.cli.terminal import show
from fl_jax.errors import UsageError, users_mistake
from fl_jax.paths import local_path
from fl_jax.privacy.accounting.mechanism import SAMPLINGS, warn_of_large_delta
from fl_jax.privacy.accounting.statement import delta_text, rounded_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment", nargs="*", metavar="EXPERIMENT key=value", help=f"({USUAL_EXPERIMENT})"
    )
    parser.add_argument("--data", metavar="DIR", help="the prepared corpus to plan for")
    parser.add_argument("--populations", "--population", type=count, nargs="+", metavar="K")
    parser.add_argument("--epsilon", type=float, help="the target")
    parser.add_argument("--sigma", type=float, help="σ_DP: show ε over deployments with this noise")
    parser.add_argument("--cohort-sizes", type=count, nargs="+", metavar="S")
    parser.add_argument("--plot", metavar="FILE", help="a PNG, PDF or SVG to write")
    parser.add_argument(
        "--sampling", choices=SAMPLINGS, help="how the server can draw cohorts (poisson)"
    )
    add_shared_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    if arguments.sigma is None and arguments.run is None:
        print_advice(arguments)
    elif arguments.data or arguments.experiment:
        raise UsageError("An experiment or --data goes with --epsilon, and not --sigma or --run.")
    else:
        _print_deployments(arguments)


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
    rows = [["cohort size", "z", *(f"K = {k:,}" for k in populations)]]
    for size in sizes:
        cells = (cell(table[k, size]) if (k, size) in table else "" for k in populations)
        rows.append([f"{size:,}", rounded_up(deployments.sigma * size), *cells])
    if target is not None:
        rows[0].append(f"least K for ε ≤ {target:g}")
        for row, found in zip(rows[1:], map(least.get, sizes), strict=True):
            row.append(f"{found[0]:,}" if found else "unreachable")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  ".join(map(str.rjust, row, widths)))
