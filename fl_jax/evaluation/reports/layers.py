"""Figures of the per-layer diagnostics."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.colors import LogNorm, Normalize

from fl_jax.evaluation.reports import drawing, wording
from fl_jax.evaluation.reports.comparisons import errors_of
from fl_jax.evaluation.reports.drawing import Plot, panels, plain_number
from fl_jax.evaluation.reports.groups import Group, grouped
from fl_jax.evaluation.reports.tables import Row
from fl_jax.federated.diagnostics import imbalance
from fl_jax.runs.scored_data import ScoredData
from fl_jax.speech.scores.speaker_errors import paired

_TERMS = {
    "dp_noise_term": "DP noise",
    "clipping_bias_term": "clipping bias",
    "variance_term": "update variance",
}

_MAPS = {
    "gradient_norm": "gradient norm",
    "gradient_norm_std": "gradient norm: spread over clients",
    "update_norm": "update norm",
    "update_norm_std": "update norm: spread over clients",
    "clipped_share": "share of clients clipped",
    "clipping_factor": "norm after over before clipping",
    "signal_to_noise": "signal to noise",
    "trust_ratio": "trust ratio",
    "psi_intra": "Ψ within clients",
    "psi_inter": "Ψ between clients",
}
_HETEROGENEITY = {
    "imbalance": "imbalance between layers",
    "share of Ψ between clients": "share of variance between clients",
}


def place(name: str) -> tuple[str, int]:
    """A layer's kind of tensor, and its block; -1 if it is in none.

    >>> place("blocks.3.qkv.kernel"), place("head.bias")
    (('qkv.kernel', 3), ('head.bias', -1))
    >>> place("decoder.layers.2.fc1.weight")
    ('decoder.fc1.weight', 2)
    """
    found = re.fullmatch(r"(.+\.)?[^.]+\.(\d+)\.(.+)", name)
    return ((found[1] or "") + found[3], int(found[2])) if found else (name, -1)


def totals(group: Group) -> dict[str, str]:
    """Its row in the table of diagnostics."""
    found = {title: _number(group.layers[key].sum()) for key, title in _TERMS.items()}
    found["imbalance between layers"], found["share of Ψ between clients"] = _heterogeneity(group)
    return {"runs": group.name} | {key: plain_number(x) for key, x in found.items()}


def _heterogeneity(group: Group) -> tuple[float, float]:
    """The layers' imbalance, and the share of the variance of ‖G‖ that lies between clients."""
    sizes, norms = (group.layers[key].filled(0) for key in ("size", "update_norm"))
    inter, intra = (group.layers[key].sum() for key in ("psi_inter", "psi_intra"))
    return _number(imbalance(sizes, norms)), _number(np.ma.divide(inter, inter + intra))


def _number(masked: float) -> float:
    return float(np.ma.filled(masked, np.nan))


def layer_maps(group: Group, name: str) -> Plot:
    kinds, rows, blocks = _layout(group)
    shown = [figure for figure in _MAPS if np.ma.filled(group.layers[figure] > 0, False).any()]
    figure, axes = panels(len(shown), 4, height=0.75 + 0.1 * len(kinds))
    for index, (ax, key) in enumerate(zip(axes, shown, strict=True)):
        grid = np.ma.masked_all((len(kinds), blocks.max() + 2))
        grid[rows, blocks + 1] = group.layers[key]
        positive = grid[np.ma.filled(grid > 0, False)]
        # At least a factor of two, or rounding would look like a pattern.
        low, high = min(positive.min(), positive.max() / 2), positive.max()
        scale = Normalize(0, 1) if key == "clipped_share" else LogNorm(low, high)
        # Not `imshow`, which would put pixels into the PDF.
        image = ax.pcolormesh(*map(np.arange, grid.shape[::-1]), grid, norm=scale)
        ax.invert_yaxis()
        bar = figure.colorbar(image, format=lambda x, _: f"{float(f'{x:.2g}'):g}")
        bar.set_ticks(np.asarray(scale.inverse(np.linspace(0, 1, 4))).tolist())
        bar.minorticks_off()
        if bar.solids:
            bar.solids.set(rasterized=False, edgecolor="face")
        ticks = np.arange(0, blocks.max() + 1, blocks.max() // 4 + 1 or 1)
        ax.set_xticks([0, *(ticks + 1)], ["–" if blocks.max() < 8 else "", *map(str, ticks)])
        ax.set_yticks(range(len(kinds)), kinds if index % 4 == 0 else [""] * len(kinds), size=6)
        ax.set_title(textwrap.fill(_MAPS[key], 20))
        ax.set_xlabel("block")
    caption = (
        "Means over the diagnosed rounds and over seeds. The first column holds the tensors "
        "outside the blocks."
    )
    title = f"By block and tensor kind: {group.words}"
    return Plot(f"layers{name}", title, caption, figure, _points(group, shown), group.name)


def bound_terms(group: Group, name: str) -> Iterator[Plot]:
    kinds, rows, _ = _layout(group)
    if not (shown := [key for key in _TERMS if np.ma.filled(group.layers[key].sum(), 0) > 0]):
        return
    figure, axes = panels(len(shown), 3, height=0.7 + 0.12 * len(kinds))
    for ax, key in zip(axes, shown, strict=True):
        parts = np.bincount(rows, group.layers[key].filled(0))
        ax.barh(range(len(kinds)), 100 * parts / parts.sum(), color="#0072B2")
        ax.set_yticks(range(len(kinds)), kinds if ax is axes[0] else [""] * len(kinds))
        ax.set(title=f"{_TERMS[key]}: {plain_number(parts.sum())}", xlabel="share of the term, %")
        ax.invert_yaxis()
    caption = (
        "Each kind of tensor's part, summed over blocks. The bound's constants are unknown, so a "
        "term compares layers and runs, and not with another term."
    )
    title = f"The bound's terms: {group.words}"
    yield Plot(f"bound{name}", title, caption, figure, _points(group, shown), group.name)


def gain_against_heterogeneity(groups: Sequence[Group]) -> Iterator[Plot]:
    kinds = [f"clipping.{key}" for key in ("kind", "split", "rule", "power", "budgets")]
    by_kind = grouped((x for x in groups if len(x.wers)), lambda group: group.config.clipping.kind)
    plain = {x.apart_from(*kinds): x for x in by_kind.get("global", ()) if x.layers}
    points: dict[Group, Row] = {}
    for group in by_kind.get("per_layer", ()):
        if (twin := plain.get(group.apart_from(*kinds))) and (both := errors_of(group, twin)):
            found = paired(*both)
            low, high = found["interval"] or (np.nan, np.nan)
            points[group] = {"runs": group.name, "data": str(group.test_data)}
            points[group] |= {"gain": found["difference"], "low": low, "high": high}
            points[group] |= zip(_HETEROGENEITY, _heterogeneity(twin), strict=True)
    for data, alike in grouped(points, lambda group: group.test_data).items():
        for few in drawing.few_at_a_time(list(grouped(alike, _rule_and_noise).items())):
            yield _gains({words: [points[group] for group in own] for words, own in few}, data)


def _rule_and_noise(group: Group) -> str:
    noise = wording.settings({"privacy.sigma": plain_number(group.privacy["sigma"])})
    return f"{wording.clipping(group.config.clipping)}, {noise}".replace("per-layer clipping, ", "")


def _gains(series: Mapping[str, Sequence[Row]], data: ScoredData) -> Plot:
    """`series` has the points, by their words in the legend."""
    points = [point for own in series.values() for point in own]
    known = [key for key in _HETEROGENEITY if any(np.isfinite(x[key]) for x in points)]
    shown = known or ["imbalance"]
    figure, axes = drawing.column(*(2.0, 1.7)[: len(shown)])
    for ax, measure in zip(axes, shown, strict=True):
        for number, (words, own) in enumerate(series.items()):
            places, gains, lows, highs = (
                [point[key] for point in own] for key in (measure, "gain", "low", "high")
            )
            look = drawing.look(number)
            ax.vlines(places, lows, highs, color=look["color"], linewidth=0.7)
            ax.plot(places, gains, look["marker"], color=look["color"], label=words)
        ax.axhline(0, color="grey", linewidth=0.7)
        ax.locator_params(axis="x", nbins=4)
        ax.set(xlabel=_HETEROGENEITY[measure], ylabel="gain in WER, points")
    if any(point["imbalance"] > 2 for point in points):
        axes[0].set_xscale("log", base=2)
        axes[0].xaxis.set_major_formatter(plain_number)
    drawing.label(figure, "Per-layer against global clipping", wording.speech(data))
    caption = (
        "Per-layer clipping wins where a whole bar lies above the line. Bars are paired 95% "
        "intervals over speakers. Heterogeneity is measured in the globally clipped twin."
    )
    return Plot("gain", "The gain from per-layer clipping", caption, figure, points)


def _points(group: Group, figures: Sequence[str]) -> list[Row]:
    values = {figure: group.layers[figure].tolist() for figure in figures}
    return [
        {"layer": layer} | {figure: own[index] for figure, own in values.items()}
        for index, layer in enumerate(group.layer_names)
    ]


def _layout(group: Group) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The kinds of tensor, and for each layer its kind's index and its block."""
    own_kinds, blocks = zip(*map(place, group.layer_names), strict=True)
    kinds = list(dict.fromkeys(own_kinds))
    return kinds, np.array([kinds.index(kind) for kind in own_kinds]), np.array(blocks)
