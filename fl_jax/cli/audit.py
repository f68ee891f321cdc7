"""Attack one real round with canary clients, for a lower bound on its ε."""

import argparse
import dataclasses
import json
import math

from fl_jax.cli.numbers import count
from fl_jax.errors import users_mistake
from fl_jax.privacy.statement import statement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    parser.add_argument("--clipping", default="per_layer", help="global, per_layer or module:name")
    parser.add_argument("--split", choices=("uniform", "dim"), default="uniform", help="of C")
    parser.add_argument("--rule", choices=("rescale", "cap"), default="rescale", help="per layer")
    parser.add_argument("--noise-multiplier", type=float, default=2.0, help="z")
    parser.add_argument("--delta", type=float, default=1e-5, help="δ")
    parser.add_argument("--canaries", type=count, default=1000, help="each joins on a coin flip")
    parser.add_argument("--confidence", type=float, default=0.95, help="of the lower bound")
    parser.add_argument("--devices", type=count, help="how many to shard over")
    parser.add_argument("--seed", type=count, default=0, help="of the canaries and the noise")
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.checks import require_count
    from fl_jax.config.settings import Clipping
    from fl_jax.federated.placement import Placement
    from fl_jax.privacy.accounting import account
    from fl_jax.privacy.mechanism import Mechanism
    from fl_jax.privacy.noise import GaussianNoise
    from fl_jax.studies.audit import audit, own_round
    from fl_jax.training import assembly

    with users_mistake():
        if arguments.devices is not None:
            require_count("devices", arguments.devices)
        mesh = Placement.on_first(arguments.devices).mesh
        rule = Clipping(arguments.clipping, split=arguments.split, rule=arguments.rule)
        if (clipping := assembly.build_clipping(rule)) is None:
            raise ValueError("without clipping there is no claim to audit")
        z, canaries = arguments.noise_multiplier, max(arguments.canaries, 1)
        claim = account([Mechanism(canaries, canaries, z, rounds=1)], arguments.delta)
        found = audit(
            own_round(clipping, GaussianNoise(z), mesh),
            bound=clipping.sensitivity,
            claimed_epsilon=claim.epsilon,
            delta=claim.delta,
            canaries=arguments.canaries,
            confidence=arguments.confidence,
            seed=arguments.seed,
        )
    if arguments.json:
        result = dataclasses.asdict(found) | {"refuted": found.refuted}
        print(json.dumps(result | {"claim": dataclasses.asdict(claim)}))
    else:
        print(
            f"claimed: {statement(dataclasses.asdict(claim))}, and one round with every client\n"
            f"audited: ε ≥ {math.floor(100 * found.lower_bound) / 100} with "
            f"{100 * found.confidence:g}% confidence ({found.right} of {found.guesses} guesses "
            f"right); this audit can show at most {found.largest_bound:.2f}\n"
            f"the claim is {'REFUTED' if found.refuted else 'not refuted'}"
        )
    return int(found.refuted)
