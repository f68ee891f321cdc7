"""Attack real rounds with canary clients, for a lower bound on their ε."""

import argparse
import dataclasses
import json
import math
from typing import TYPE_CHECKING

from fl_jax.checks import require_count
from fl_jax.cli.commands.privacy import add_correlation_arguments, count
from fl_jax.cli.terminal import show
from fl_jax.errors import users_mistake
from fl_jax.privacy.accounting.mechanism import usual_sampling
from fl_jax.privacy.accounting.statement import statement

if TYPE_CHECKING:
    from fl_jax.privacy.accounting.accountant import Guarantee
    from fl_jax.privacy.clipping import Clipping
    from fl_jax.privacy.plan import PrivacyPlan

_ROUNDS, _SEPARATION = 32, 8
# A claim far above this is out of a thousand canaries' sight. One round has it at z = 2.
_EPSILON = _ONE_ROUNDS_NOISE = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--clipping", default="per_layer", help="as clipping.kind (per_layer)")
    add("--split", choices=("uniform", "dim"), default="uniform", help="of C (uniform)")
    add("--rule", choices=("rescale", "cap"), default="rescale", help="per layer (rescale)")
    add("--aggregator", metavar="MODULE:NAME", help="a mechanism of your own")
    add("--noise-multiplier", type=float, metavar="Z", help="(that of ε = 2)")
    add_correlation_arguments(parser)
    add("--rounds", type=count, help=f"(1; {_ROUNDS} with a separation)")
    add("--cohort-size", type=count, metavar="S", help="(all the canaries whose turn it is)")
    add("--delta", type=float, default=1e-5, help="δ (1e-5)")
    add("--canaries", type=count, default=1000, help="each joins on a coin flip (1000)")
    add("--confidence", type=float, default=0.95, help="of the lower bound (0.95)")
    add("--devices", type=count, help="how many to shard over (all)")
    add("--devices-per-client", type=count, default=1, help="how many hold one model (1)")
    add("--seed", type=count, default=0, help="of the canaries and the noise (0)")
    add("--json", action="store_true")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.config import settings
    from fl_jax.config.parts.assembly import build_aggregator, build_clipping
    from fl_jax.execution.placement import Placement
    from fl_jax.federated.auditing import contract
    from fl_jax.federated.auditing.canaries import audit, own_round

    with users_mistake():
        if arguments.devices is not None:
            require_count("devices", arguments.devices)
        require_count("devices per client", arguments.devices_per_client)
        placement = Placement.on_first(arguments.devices)
        mesh = placement.in_replicas_of(arguments.devices_per_client).mesh
        rule = settings.Clipping(arguments.clipping, split=arguments.split, rule=arguments.rule)
        if (clipping := build_clipping(rule)) is None:
            raise ValueError("without clipping there is no claim to audit")
        plan, rounds, claim = _claim(arguments, clipping)
        aggregator = build_aggregator(settings.Aggregator(arguments.aggregator))
        found = audit(
            own_round(plan, mesh, aggregator=aggregator),
            bound=clipping.sensitivity,
            claimed_epsilon=claim.epsilon,
            delta=claim.delta,
            canaries=arguments.canaries,
            confidence=arguments.confidence,
            seed=arguments.seed,
            rounds=rounds,
            sampler=plan.sampler(arguments.seed),
        )
        # Canaries show only a fault that costs much privacy. These show one that costs any.
        clauses = {}
        if rounds > 1:
            clauses["covariance"] = contract.Trial(plan, aggregator, mesh=mesh).covariance(rounds)
            clauses["separation"] = contract.separation(plan)
    is_refuted = found.refuted or not all(clause.holds for clause in clauses.values())
    if arguments.json:
        checks = {name: x._asdict() | {"holds": x.holds} for name, x in clauses.items()}
        result = dataclasses.asdict(found) | {"refuted": is_refuted, "rounds": rounds}
        show(json.dumps(result | {"checks": checks, "claim": dataclasses.asdict(claim)}))
        return int(is_refuted)
    span = "one round" if rounds == 1 else f"{rounds:,} rounds"
    cohorts = "every client" if plan.cohort_size == plan.population else "such cohorts"
    show(
        f"claimed: {statement(dataclasses.asdict(claim))}, and {span} with {cohorts}",
        f"audited: ε ≥ {math.floor(100 * found.lower_bound) / 100} with "
        f"{100 * found.confidence:g}% confidence ({found.right} of {found.guesses} guesses "
        f"right); this audit can show at most {found.largest_bound:.2f}",
    )
    for name, clause in clauses.items():
        show(f"the {name} is {'as stated' if clause.holds else 'NOT as stated'}")
    show(f"the claim is {'REFUTED' if is_refuted else 'not refuted'}")
    return int(is_refuted)


def _claim(
    arguments: argparse.Namespace, clipping: "Clipping"
) -> tuple["PrivacyPlan", int, "Guarantee"]:
    """The plan to audit, for how many rounds, and their guarantee."""
    from fl_jax.privacy.accounting.accountant import account
    from fl_jax.privacy.accounting.calibration import calibrate, designed
    from fl_jax.privacy.noise import noise_with
    from fl_jax.privacy.plan import PrivacyPlan
    from fl_jax.privacy.secrecy import known_secret

    noise, separation = arguments.noise or "independent", arguments.separation
    if separation is None and noise in ("blt", "banded"):
        separation = _SEPARATION
    rounds = arguments.rounds
    if rounds is None:
        rounds = 1 if separation is None else _ROUNDS
    require_count("canaries", arguments.canaries, least=10)
    size = arguments.cohort_size
    if size is None:
        size = max(arguments.canaries // (separation or 1), 1)
    sampling = usual_sampling(noise, separation)
    parameters = designed(
        arguments.canaries,
        size,
        rounds,
        sampling=sampling,
        noise=noise,
        separation=separation,
        bits=arguments.bits,
    )
    z = arguments.noise_multiplier
    if z is None and rounds > 1:
        z = calibrate(parameters, rounds, _EPSILON, arguments.delta).noise_multiplier
    z = _ONE_ROUNDS_NOISE if z is None else z
    claim = account([parameters.mechanism(rounds, z)], arguments.delta)
    added = noise_with(z, parameters.correlation)
    secret = known_secret(arguments.seed)  # Canaries are nobody, and an audit should repeat.
    plan = PrivacyPlan(
        parameters.population, size, clipping, added, sampling, separation, secret=secret
    )
    return plan, rounds, claim
