"""Compute ε from the noise, or the noise from a target ε."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from fl_jax.cli.terminal import show
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting.mechanism import NOISES, SAMPLINGS, usual_sampling
from fl_jax.privacy.accounting.statement import statement
from fl_jax.progress import working_on
from fl_jax.studies.planning.given import CAVEAT, MECHANISM, settings

if TYPE_CHECKING:
    from fl_jax.privacy.accounting.accountant import Guarantee

_NOISE = ("noise_multiplier", "sigma", "epsilon")
_SETTING = ("population", "cohort_size", "rounds", "delta")


def count(text: str) -> int:
    """A whole number, also as 1e6 or 1_000_000."""
    try:
        if (value := float(text)).is_integer():
            return int(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number such as 2000 or 1e6")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--population", type=count, metavar="K")
    parser.add_argument("--cohort-size", type=count, metavar="S")
    noise = parser.add_mutually_exclusive_group()
    noise.add_argument("--noise-multiplier", type=float, metavar="Z")
    noise.add_argument("--sigma", type=float, help="the paper's σ_DP = Z/S")
    noise.add_argument("--epsilon", type=float, help="a target, for which to find the noise")
    parser.add_argument("--sampling", choices=SAMPLINGS, help="(the one that suits the noise)")
    add_correlation_arguments(parser)
    add_shared_arguments(parser)


def add_correlation_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--noise", choices=NOISES, type=str.lower, help="its kind (independent)")
    parser.add_argument("--bits", type=count, help="of the sum, under skellam noise (16)")
    parser.add_argument(
        "--separation", type=count, metavar="B", help="the least rounds between a client's rounds"
    )


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=count, metavar="T")
    parser.add_argument("--delta", type=float, metavar="D")
    parser.add_argument("--accountant", choices=("pld", "rdp"), help="(pld)")
    parser.add_argument("--run", help="a run folder, which gives the settings that are left out")
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    noise = tuple(key for key in _NOISE if getattr(arguments, key) is not None)
    flags = (*_NOISE, *_SETTING, *MECHANISM)
    if arguments.run and all(getattr(arguments, key) is None for key in flags):
        from fl_jax.runs.stored_run import StoredRun

        found, caveat = StoredRun(arguments.run).privacy(), ""
    elif noise or arguments.run:
        given = settings(vars(arguments), (*_SETTING, *(noise or ("sigma",))))
        usual = usual_sampling(given.get("noise", "independent"), given.get("separation"))
        given.setdefault("sampling", usual)
        with users_mistake():
            found = dataclasses.asdict(_what_if(given, arguments.run))
        caveat = "not the run's own: " if arguments.run else ""
        if caveat:
            found["caveat"] = CAVEAT
    else:
        raise UsageError("Give one of --noise-multiplier, --sigma and --epsilon.")
    show(json.dumps(found) if arguments.json else caveat + statement(found))


@working_on("computing ε")
def _what_if(given: dict[str, Any], run: str | None) -> "Guarantee":
    """An extended run keeps its matrix, and so does a question about its own mechanism."""
    from fl_jax.privacy.accounting.calibration import designed, guarantee_of, privacy_guarantee

    if run is None:
        return privacy_guarantee(**given)
    from fl_jax.runs.stored_run import StoredRun

    own = StoredRun(run).ledger.parameters
    kept = {"noise": own.correlation.kind, "sampling": own.sampling, "separation": own.separation}
    kept |= {"bits": own.correlation.bits} if own.correlation.bits else {}
    if not kept.items() <= given.items():
        return privacy_guarantee(**given)
    sizes = (given["population"], given["cohort_size"], given["rounds"])
    parameters = designed(*sizes, sampling=own.sampling, separation=own.separation)
    rest = {key: given[key] for key in ("rounds", "delta", "accountant", *_NOISE) if key in given}
    return guarantee_of(dataclasses.replace(parameters, correlation=own.correlation), **rest)
