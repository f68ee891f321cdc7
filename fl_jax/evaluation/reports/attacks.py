"""What an attack found: in words, and as a curve under the ceiling that the guarantee sets."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fl_jax.data.canaries import TOO_FEW
from fl_jax.evaluation.reports import wording
from fl_jax.evaluation.reports.drawing import Plot, column, label, look, plain_number
from fl_jax.privacy.accounting.statement import delta_text, rounded_up
from fl_jax.privacy.accounting.trade_off import gaussian_tpr, most_tpr

_CEILING_POINTS = 100


def is_refuted(found: Mapping[str, Any], epsilon: float | None) -> bool:
    return epsilon is not None and (found["epsilon_lower_bound"] or 0) > epsilon


def findings(found: Mapping[str, Any], epsilon: float | None) -> list[str]:
    """A few sentences on a result of `fl_jax.attack`, given the ε that the run claims."""
    members, others, (low, high) = found["members"], found["non_members"], found["interval"]
    sure = f"{found['confidence']:.0%}"
    groups = {
        "canaries": f"{members:,} canaries who were clients from {others:,} who were not",
        "clients": f"{members:,} clients from {others:,} test speakers",
    }
    sentences = [
        f"The attack tells {groups[found['attacked']]} with an AUC of {found['auc']:.3f} "
        f"({sure} interval: {low:.3f} to {high:.3f}). Guessing has 0.5.",
        f"It finds {round(found['tpr'] * members):,} of the former while wrongly accusing "
        f"{round(found['fpr'] * others):,} of the latter.",
    ]
    if found["turns"] < 1:
        sentences.append(
            f"A client trained in only {found['turns']:.2g} rounds on average, so many of the "
            "former never did. The model may give away far more of those who did."
        )
    if (bound := found["epsilon_lower_bound"]) is None:
        return [
            *sentences,
            f"On the starting model, the same attack has an AUC of {found['start_auc']:.3f}.",
            f"There is no bound on ε: {found['reason']}.",
        ]
    sentences.append(
        f"It shows ε ≥ {_rounded_down(bound)} with {sure} confidence ({found['right']:,} of "
        f"{found['guesses']:,} guesses were right). With this many canaries, that bound cannot "
        f"exceed {_rounded_down(found['largest_bound'])}."
    )
    if epsilon is not None and is_refuted(found, epsilon):
        sentences.append(f"The claim of ε = {rounded_up(epsilon)} is REFUTED.")
    elif found["too_few"]:
        sentences.append(TOO_FEW)
    elif epsilon is not None:
        could_not = ", and no attack on so few could refute it" * (found["largest_bound"] < epsilon)
        sentences.append(f"The claim of ε = {rounded_up(epsilon)} is not refuted{could_not}.")
    return sentences


def roc_curve(run: str, found: Mapping[str, Any], claim: Mapping[str, Any]) -> Plot:
    figure, (ax,) = column(2.9)
    least = 0.5 / max(found["members"], found["non_members"])  # The axes cannot show 0.
    fprs = np.geomspace(least, 1, _CEILING_POINTS)
    attack = f"the attack on {found['attacked']}, AUC {found['auc']:.2f}"
    curves = {attack: (np.array(found["roc"]["fpr"]), np.array(found["roc"]["tpr"]))}
    curves |= {series: (fprs, tprs) for series, tprs in _ceilings(claim, fprs).items()}
    points = []
    for number, (series, (xs, ys)) in enumerate(curves.items()):
        style: dict[str, Any] = look(number) | {"marker": ""}
        ax.plot(xs.clip(min=least), ys.clip(min=least), label=series, clip_on=False, **style)
        points += [{"series": series, "fpr": x, "tpr": y} for x, y in zip(xs, ys, strict=True)]
    ax.plot([least, 1], [least, 1], color="grey", linewidth=0.7, label="guessing")
    ax.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1))
    ax.set(xlabel="false-positive rate", ylabel="true-positive rate")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(plain_number)
    ax.minorticks_off()
    label(figure, wording.name(run))
    caption = (
        "The share of members whom the attack finds, against the share of others whom it accuses. "
        "A rate of 0 is drawn at the edge. Near that edge the curve rests on a few speakers, and "
        f"may cross a ceiling by chance. Run: {run}."
    )
    return Plot("attack", "Membership inference", caption, figure, points)


def _ceilings(claim: Mapping[str, Any], fprs: np.ndarray) -> dict[str, np.ndarray]:
    if (epsilon := claim["epsilon"]) is None:
        return {}
    figures = f"ε = {rounded_up(epsilon)} at δ = {delta_text(claim['delta'])}"
    ceilings = {f"ceiling of {figures}": most_tpr(np.array([epsilon]), claim["delta"], fprs)}
    if (mu := claim["mu"]) is not None:
        ceilings[f"ceiling of μ = {rounded_up(mu)}"] = gaussian_tpr(mu, fprs)
    return ceilings


def _rounded_down(bound: float) -> str:
    return f"{math.floor(100 * bound) / 100:g}"
