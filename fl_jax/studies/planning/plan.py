"""The two questions that a plan answers: how to reach an ε, and what ε a noise gives."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_jax.checks import require_count
from fl_jax.errors import UsageError, users_mistake
from fl_jax.paths import local_path
from fl_jax.privacy.accounting.mechanism import warn_of_large_delta
from fl_jax.progress import working_on
from fl_jax.studies.planning.given import CAVEAT, settings

USUAL_EXPERIMENT = "lamb_perlayer"


def plan(
    experiment: str | Path | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    epsilon: float | None = None,
    data: str | Path | None = None,
    population: int | None = None,
    sigma: float | None = None,
    run: str | Path | None = None,
    populations: Sequence[int] = (),
    cohort_sizes: Sequence[int] = (),
    rounds: int | None = None,
    delta: float | None = None,
    sampling: str | None = None,
    accountant: str | None = None,
    plot: str | Path | None = None,
    on_choices: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """What `fl-jax plan --json` prints. The keywords are that command's flags.

    With `epsilon`, and `data` or a `population`, it weighs `choices` of cohort and noise.
    The result has the `chosen` one, with its `privacy`, its `seconds` and its `command`.

    With `sigma` or `run`, the result's `table` has ε for each population and cohort size. With
    `epsilon` too, `smallest` has the least population that reaches it, for each cohort size.

    Args:
      experiment: A shipped name or a YAML file. The default is "lamb_perlayer".
      overrides: As for `fl_jax.run`.
      epsilon: The target.
      data: The prepared corpus to plan for.
      sigma: The paper's σ_DP.
      run: A run folder, which gives the settings that are left out.
      plot: A PNG, PDF or SVG to write, with `sigma` or `run`.
      on_choices: Gets the result as far as its choices, before the dry run that finds the cost.

    Raises:
      UsageError: A setting or a file is wrong.
    """
    with users_mistake():
        populations = _counts("--population", populations) + _counts("--population", population)
        sizes = _counts("--cohort-sizes", cohort_sizes)
        epsilon, delta = _number("--epsilon", epsilon), _number("--delta", delta)
        sigma = _number("--sigma", sigma)
        rounds = None if rounds is None else _count("--rounds", rounds, least=0)
        if sigma is not None or run is not None:
            if data or experiment or overrides:
                raise UsageError(
                    "An experiment or --data goes with --epsilon, and not --sigma or --run."
                )
            flags = {"run": run, "sigma": sigma, "rounds": rounds, "delta": delta}
            flags |= {"sampling": sampling, "accountant": accountant}
            return _for_noise(flags, populations, sizes, epsilon, plot)
        if plot:
            raise UsageError("--plot goes with --sigma or --run.")
        flags = {"data": data, "rounds": rounds, "sampling": sampling}
        flags |= {"privacy.delta": delta, "privacy.accountant": accountant}
        return _for_target(experiment, overrides, flags, populations, sizes, epsilon, on_choices)


def _for_target(
    experiment: str | Path | None,
    overrides: Sequence[str] | Mapping[str, Any],
    flags: Mapping[str, Any],
    populations: list[int],
    sizes: list[int],
    epsilon: float | None,
    on_choices: Callable[[dict[str, Any]], object] | None,
) -> dict[str, Any]:
    from fl_jax.config.overrides import as_typed  # `--help` does without it.

    given = as_typed(overrides) + as_typed({key: x for key, x in flags.items() if x is not None})
    sources = len(populations) + any(override.startswith("data=") for override in given)
    if epsilon is None or sources > 1 or not (experiment or sources):
        raise UsageError(
            "Give --epsilon, with either --data DIR or one --population K.\n"
            "For ε at a given noise, give --sigma, --rounds and --delta, or --run."
        )
    with contextlib.ExitStack() as choosing:
        choosing.enter_context(working_on("planning"))
        from fl_jax.studies.planning.advice import advise  # Slow to import.

        def chosen(found: dict[str, Any]) -> None:
            choosing.close()  # A terminal's spinner would draw over what the caller prints.
            if on_choices:
                on_choices(found)

        return advise(
            str(experiment or USUAL_EXPERIMENT),
            given,
            epsilon=epsilon,
            population=populations[0] if populations else None,
            cohort_sizes=sizes,
            on_choices=chosen,
        )


@working_on("computing ε")
def _for_noise(
    flags: Mapping[str, Any],
    populations: list[int],
    sizes: list[int],
    target: float | None,
    figure: str | Path | None,
) -> dict[str, Any]:
    from fl_jax.studies.planning.deployments import Deployments, plot, records, require_free

    given, caveat = settings(flags, ("sigma", "rounds", "delta")), CAVEAT if flags["run"] else None
    if given.pop("noise", "independent") != "independent":
        raise UsageError(
            "This plans for independent noise, and the run's is another. Ask `fl-jax privacy "
            "--run` about another --population and --cohort-size."
        )
    if given.pop("separation", 1) > 1 or given.get("sampling") == "separated":
        raise UsageError("This plans for cohorts with no separation. Add --sampling poisson.")
    if figure:
        require_free(local_path(figure))
    deployments = Deployments(**given)
    sizes = sizes or deployments.usual_cohort_sizes()
    populations = populations or deployments.usual_populations()
    if not (table := deployments.table(populations, sizes)):
        raise UsageError("Every cohort size exceeds every population.")
    least = {} if target is None else {s: deployments.smallest_population(s, target) for s in sizes}
    if figure:
        plot(deployments, table, target, local_path(figure), caveat)
    reached = {(found[0], size): found[1] for size, found in least.items() if found}
    warn_of_large_delta(deployments.delta, max(population for population, _ in table | reached))
    return {
        "settings": dataclasses.asdict(deployments),
        "populations": populations,
        "cohort_sizes": sizes,
        "table": records(table),
        "smallest": records(reached),
        **({"caveat": caveat} if caveat else {}),
    }


def _counts(flag: str, given: Any) -> list[int]:
    """None, one or several."""
    return [] if given is None else [_count(flag, x) for x in np.atleast_1d(given).tolist()]


def _count(flag: str, given: Any, least: int = 1) -> int:
    """As on the command line, 1e6 is a whole number."""
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    require_count(flag, given, least=least)
    return int(given)


def _number(flag: str, given: Any) -> float | None:
    if not (given is None or isinstance(given, numbers.Real)):
        raise UsageError(f"{flag} must be a number; got {given!r}")
    return None if given is None else float(given)
