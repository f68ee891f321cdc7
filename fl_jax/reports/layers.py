"""Figures of the per-layer diagnostics."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.colors import LogNorm, Normalize

from fl_jax.reports.drawing import Plot, panels, plain_number, wrapped
from fl_jax.reports.groups import Group

TERMS = {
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
    "psi_intra": "Ψ intra",
    "psi_inter": "Ψ inter",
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


def layer_imbalance(group: Group) -> float:
    """The standard deviation, over layers, of log₁₀ of the update's size for each weight."""
    return np.ma.log10(group.layers["update_norm"] / np.sqrt(group.layers["size"])).std()


def client_heterogeneity(group: Group) -> float:
    """The share of the variance of ‖G‖ that lies between clients."""
    inter, intra = (group.layers[key].sum() for key in ("psi_inter", "psi_intra"))
    return np.ma.divide(inter, inter + intra)


def layer_maps(group: Group, name: str) -> Plot:
    kinds, rows, blocks = _layout(group)
    shown = [figure for figure in _MAPS if np.ma.filled(group.layers[figure] > 0, False).any()]
    figure, axes = panels(len(shown), 4, height=0.9 + 0.13 * len(kinds))
    for index, (ax, key) in enumerate(zip(axes, shown, strict=True)):
        grid = np.ma.masked_all((len(kinds), blocks.max() + 2))
        grid[rows, blocks + 1] = group.layers[key]
        positive = grid[np.ma.filled(grid > 0, False)]
        # At least a factor of two, or rounding would look like a pattern.
        low, high = min(positive.min(), positive.max() / 2), positive.max()
        scale = Normalize(0, 1) if key == "clipped_share" else LogNorm(low, high)
        image = ax.imshow(grid, norm=scale, aspect="auto", interpolation="nearest")
        bar = figure.colorbar(image, format=lambda x, _: f"{float(f'{x:.2g}'):g}")
        bar.set_ticks(np.asarray(scale.inverse(np.linspace(0, 1, 4))).tolist())
        bar.minorticks_off()
        ticks = np.arange(0, blocks.max() + 1, blocks.max() // 4 + 1 or 1)
        ax.set_xticks([0, *(ticks + 1)], ["–" if blocks.max() < 8 else "", *map(str, ticks)])
        ax.set_yticks(range(len(kinds)), kinds if index % 4 == 0 else [""] * len(kinds), size=7)
        ax.set_title(wrapped(_MAPS[key], 22), size=9)
        ax.set_xlabel("block")
    caption = (
        "Means over the diagnosed rounds and over seeds. The first column holds the tensors "
        "outside the blocks."
    )
    return Plot(f"layers{name}", f"By block and tensor kind: {group.name}", caption, figure)


def bound_terms(group: Group, name: str) -> Iterator[Plot]:
    kinds, rows, _ = _layout(group)
    if not (shown := [key for key in TERMS if np.ma.filled(group.layers[key].sum(), 0) > 0]):
        return
    figure, axes = panels(len(shown), 3, height=0.9 + 0.17 * len(kinds))
    for ax, key in zip(axes, shown, strict=True):
        parts = np.bincount(rows, group.layers[key].filled(0))
        ax.barh(range(len(kinds)), 100 * parts / parts.sum())
        ax.set_yticks(range(len(kinds)), kinds if ax is axes[0] else [""] * len(kinds), size=8)
        ax.set(title=f"{TERMS[key]}: {plain_number(parts.sum())}", xlabel="share of the term, %")
        ax.invert_yaxis()
    caption = (
        "Each kind of tensor's part, summed over blocks. The bound's constants are unknown, so a "
        "term compares layers and runs, and not with another term."
    )
    yield Plot(f"bound{name}", f"The bound's terms: {group.name}", caption, figure)


def gain_against_heterogeneity(groups: Sequence[Group]) -> Iterator[Plot]:
    finished = [group for group in groups if len(group.wers)]
    kinds = [f"clipping.{key}" for key in ("kind", "split", "rule", "power", "budgets")]
    plain = {g.apart_from(*kinds): g for g in finished if g.clipping == "global" and g.layers}
    pairs = [
        (group, plain[group.apart_from(*kinds)])
        for group in finished
        if group.config.clipping.kind == "per_layer" and group.apart_from(*kinds) in plain
    ]
    if not pairs:
        return
    figure, axes = panels(2, 2, height=3.2 + 0.18 * (len(pairs) // 2))
    measures = {
        "imbalance between layers, decades": layer_imbalance,
        "share of Ψ between clients": client_heterogeneity,
    }
    for ax, (label, measure) in zip(axes, measures.items(), strict=True):
        for own, baseline in pairs:
            ax.errorbar(
                np.ma.filled(measure(baseline), np.nan),
                baseline.wers.mean() - own.wers.mean(),
                np.hypot(own.spread, baseline.spread),
                fmt="o",
                capsize=3,
                label=wrapped(own.name, 90) if ax is axes[0] else None,
            )
        ax.axhline(0, color="grey", linewidth=1)
        ax.set(xlabel=label, ylabel="global WER − per-layer WER")
    figure.legend(loc="outside lower center", ncols=2)
    caption = (
        "Above the line, per-layer clipping wins. Heterogeneity is measured in the globally "
        "clipped twin. Bars are the standard deviation of the difference."
    )
    yield Plot("gain", "The gain from per-layer clipping", caption, figure)


def _layout(group: Group) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The kinds of tensor, and for each layer its kind's index and its block."""
    own_kinds, blocks = zip(*map(place, group.layer_names), strict=True)
    kinds = list(dict.fromkeys(own_kinds))
    return kinds, np.array([kinds.index(kind) for kind in own_kinds]), np.array(blocks)
