"""How large a deployment must be for a noise level σ_DP to give a useful ε."""

import dataclasses
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.checks import require_positive
from fl_jax.privacy.accounting.accountant import Guarantee, account, epsilon_of
from fl_jax.privacy.accounting.calibration import least_within
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.privacy.accounting.statement import delta_text, rounded_up
from fl_jax.runs.files import write_whole
from fl_jax.runs.own_files import is_drawn, refuse_to_replace

LARGEST_POPULATION = 10**10

_POINTS_HEADER = "population,cohort_size,epsilon,".encode("utf-8-sig")


@dataclasses.dataclass(frozen=True)
class Deployments:
    """Deployments that share σ_DP, and so the model's quality: a cohort of S gets z = σ_DP·S."""

    sigma: float
    rounds: int
    delta: float
    sampling: str = "poisson"
    accountant: str = "pld"

    def __post_init__(self) -> None:
        require_positive("sigma", self.sigma)

    def guarantee(self, population: int, cohort_size: int) -> Guarantee:
        return account(self._mechanisms(population, cohort_size), self.delta, self.accountant)

    def _mechanisms(self, population: int, cohort_size: int) -> list[Mechanism]:
        z = self.sigma * cohort_size
        return [Mechanism(population, cohort_size, z, self.rounds, self.sampling)]

    def table(
        self, populations: Sequence[int], cohort_sizes: Sequence[int]
    ) -> dict[tuple[int, int], Guarantee]:
        return {(k, s): self.guarantee(k, s) for s in cohort_sizes for k in populations if s <= k}

    def smallest_population(self, cohort_size: int, epsilon: float) -> tuple[int, Guarantee] | None:
        """About the least K that meets the target, and its guarantee; None if 10¹⁰ does not."""
        if (everyone := self.guarantee(cohort_size, cohort_size)).epsilon <= epsilon:
            return cohort_size, everyone

        def epsilon_at(population: float) -> float:
            mechanisms = self._mechanisms(math.floor(population), cohort_size)
            return epsilon_of(mechanisms, self.delta, self.accountant)[0]

        most = max(LARGEST_POPULATION, cohort_size)
        population = math.floor(least_within(epsilon_at, epsilon, cohort_size, most))
        found = self.guarantee(population, cohort_size)
        return (population, found) if found.epsilon <= epsilon else None

    def usual_cohort_sizes(self) -> list[int]:
        """Those with z from 0.5 to 8, which span useless ε to diminishing returns."""
        return sorted({max(round(z / self.sigma), 1) for z in (0.5, 1, 2, 4, 8)})

    def usual_populations(self) -> list[int]:
        """Powers of ten around √T/σ_DP, where a large cohort's ε is of order one."""
        middle = round(math.log10(math.sqrt(max(self.rounds, 1)) / self.sigma))
        return sorted({10 ** max(power, 1) for power in range(middle - 1, middle + 3)})


def plot(
    deployments: Deployments,
    table: dict[tuple[int, int], Guarantee],
    target: float | None,
    path: Path,
    caveat: str | None = None,
) -> None:
    """Writes the figure, and beside it a CSV of its points."""
    import matplotlib  # Slow to import, and only this needs it.
    from matplotlib import ticker

    from fl_jax.evaluation.reports import drawing

    found, sizes = list(table.values()), sorted({size for _, size in table})
    accountants = " or ".join(sorted({guarantee.accountant.upper() for guarantee in found}))
    with matplotlib.rc_context(drawing.STYLE):
        figure, (axes,) = drawing.column(2.3)
        for series, size in enumerate(sizes):
            populations = sorted(k for k, s in table if s == size)
            epsilons = [table[k, size].epsilon for k in populations]
            axes.loglog(populations, epsilons, label=f"cohort of {size:,}", **drawing.look(series))
        if target is not None:
            axes.axhline(target, color="grey", linewidth=0.7, label=f"target ε = {target:g}")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.set_xticks(sorted({population for population, _ in table}))
        axes.yaxis.set_major_formatter(drawing.plain_number)
        if max(x.epsilon for x in found) < 100 * min(x.epsilon for x in found):
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.minorticks_off()
        axes.set(xlabel="population K", ylabel=f"ε at δ = {delta_text(deployments.delta)}")
        drawing.label(
            figure,
            f"Noise σ = {rounded_up(deployments.sigma, 6)}, {deployments.rounds:,} rounds"
            + f", cohort of {sizes[0]:,}" * (len(sizes) == 1),
            f"{deployments.sampling} sampling, {found[0].adjacency} adjacency, {accountants}",
            caveat,
        )
        kind = path.suffix.removeprefix(".") or "png"
        figure.savefig(drawn := io.BytesIO(), format=kind)
    points = [record | {"caveat": caveat} for record in records(table)]
    write_whole(path.with_suffix(".csv"), drawing.points_csv(points))
    write_whole(path if path.suffix else path.with_suffix(".png"), drawn.getvalue())


def require_free(path: Path) -> None:
    """Refuses to plot over a user's files. An earlier plot is known by the points beside it."""
    figure, points = path.with_suffix(path.suffix or ".png"), path.with_suffix(".csv")
    has_points = points.is_file() and points.read_bytes().startswith(_POINTS_HEADER)
    is_signed = figure.suffix.lower() not in (".png", ".pdf", ".svg") or is_drawn(figure)
    is_own = {figure: has_points and is_signed, points: has_points}
    refuse_to_replace(file for file in is_own if file.exists() and not is_own[file])


def records(table: dict[tuple[int, int], Guarantee]) -> list[dict[str, Any]]:
    return [
        {"population": population, "cohort_size": size, **dataclasses.asdict(guarantee)}
        for (population, size), guarantee in table.items()
    ]
