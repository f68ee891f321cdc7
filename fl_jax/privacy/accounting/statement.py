"""A guarantee in words."""

import decimal
from collections.abc import Iterable, Mapping
from typing import Any

from fl_jax.privacy.accounting.caveats import Scope

# That of the attack which a statement speaks of.
FALSE_POSITIVE_RATE = 0.01
# Sampling gives a heavier tail than a Gaussian's, so a μ holds only down to some error rate. We
# chose the one at which ours is gdpnum's (arXiv:2503.10945) for 100 rounds at z = 1 and q = 0.05.
RAREST_ERROR = 1 / 15_000

_NOISE_NAMES = {"blt": "BLT", "banded": "banded", "skellam": "Skellam"}


def rounded_up(value: float, digits: int = 3) -> str:
    """Never below the value: an ε, or the noise that it needs, is not true if rounded down.

    >>> rounded_up(7.991), rounded_up(8.0), rounded_up(0.012301)
    ('8', '8', '0.0124')
    """
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(format(value, '.15g'))):g}"


def delta_text(value: float) -> str:
    """A δ is not true if rounded down either.

    >>> delta_text(1e-5), delta_text(1 / 69_506_000)
    ('1e-05', '1.43873e-08')
    """
    return rounded_up(value, 6)


def statement(guarantee: Mapping[str, Any]) -> str:
    """The fields of a `Guarantee` as one line, or the reason why there is no ε."""
    if guarantee["epsilon"] is None:
        return f"no ε: {guarantee['reason']}"
    sampling, noise, separation = (guarantee[key] for key in ("sampling", "noise", "separation"))
    cohorts = f"{'Poisson' if sampling == 'poisson' else 'fixed-size'} cohorts"
    if separation > 1 or sampling == "separated":
        cohorts += f" with a separation of {separation:,}"
    details = [
        f"z = {rounded_up(guarantee['noise_multiplier'], 5)}",
        f"σ_DP = {rounded_up(guarantee['sigma'], 5)}",
        *([f"{_NOISE_NAMES[noise]} noise"] if noise in _NOISE_NAMES else []),
        cohorts,
        f"{guarantee['adjacency']} adjacency",
        f"{guarantee['accountant'].upper()} accountant",
        *([] if guarantee["mu"] is None else [f"μ = {rounded_up(guarantee['mu'])}"]),
    ]
    figures = f"ε = {rounded_up(guarantee['epsilon'])} at δ = {delta_text(guarantee['delta'])}"
    notes = [against_whom(guarantee), *guarantee.get("scope", ()), seed_note(guarantee)]
    notes.append(choice_note(guarantee))
    return "; ".join([f"{figures} ({', '.join(details)})", *filter(None, notes)])


def best_attack(guarantee: Mapping[str, Any]) -> str:
    """What a guarantee means, for somebody who does not know ε."""
    mu, found = guarantee["mu"], rounded_up(100 * guarantee["best_attack_tpr"], 2)
    sentence = (
        f"An attack that wrongly accuses {FALSE_POSITIVE_RATE:.0%} of the people who did not take "
        f"part can find at most {found}% of those who did"
    )
    if mu is None:
        return f"{sentence}."
    fit = f"the guarantee is close to Gaussian DP with μ = {rounded_up(mu)}"
    is_exact = guarantee["rho"] is not None
    limit = "" if is_exact else f", at error rates down to 1 in {round(1 / RAREST_ERROR):,}"
    return f"{sentence}: {fit}{limit}."


def against_whom(guarantee: Mapping[str, Any]) -> str:
    """Nothing without secure aggregation, where ε never holds against the server."""
    if guarantee["noise"] != "skellam":
        return ""
    if (server := guarantee["server_epsilon"]) is None:
        return "it holds against all but the server, which an earlier training or search trusted"
    honest = "a server that follows the protocol"
    if server <= guarantee["epsilon"]:
        adjacency = " under zero-out adjacency" * (guarantee["adjacency"] == "add-remove")
        return f"it holds against {honest}, too{adjacency}"
    return (
        f"it holds against all but the server; against {honest}, which knows who took part, "
        f"ε = {rounded_up(server)} under zero-out adjacency"
    )


def with_choice(guarantee: Mapping[str, Any]) -> dict[str, Any]:
    """A run's guarantee, with the figures that hold for it as the choice of its study."""
    return {**guarantee, **guarantee.get("chosen", {})}


def choice_note(guarantee: Mapping[str, Any]) -> str:
    """Nothing, unless a study chose this run among others."""
    if not (chosen := guarantee.get("chosen")):
        return ""
    if chosen["epsilon"] is None:
        return f"no ε covers its study's choice of it: {chosen['reason']}"
    figure = f"with its study's choice of it, ε = {rounded_up(chosen['epsilon'])}"
    is_hidden = Scope.WHILE_HIDDEN in chosen.get("scope", ())
    return f"{figure} ({Scope.WHILE_HIDDEN})" if is_hidden else figure


def seed_note(guarantee: Mapping[str, Any]) -> str:
    """Nothing, unless the noise came from a seed that somebody may know."""
    return {
        True: "",
        False: "known seed, which reveals the noise: for a release, train anew with "
        "privacy.secret_seed=true",
        None: "it assumes a secret seed, and the run did not record whether it had one",
    }[guarantee.get("secret_seed", True)]


def seed_kind(secret: bool | None) -> str:
    """For a table or a label."""
    return {True: "secret", False: "known", None: "unrecorded"}[secret]


def all_secret(seeds: Iterable[bool | None]) -> bool | None:
    """False if any seed is known, and otherwise None if any was not recorded."""
    kinds = set(seeds)
    if False in kinds:
        return False
    return None if None in kinds else True


def statements(own: Mapping[str, Any]) -> list[str]:
    """A run's own guarantee and, apart from it, any extrapolation."""
    if not (larger := own.get("extrapolated")):
        return [statement(own)]
    return [
        statement(own),
        f"not this model's: {larger['population']:,} clients in cohorts of "
        f"{larger['cohort_size']:,} would have {statement(larger)}",
    ]
