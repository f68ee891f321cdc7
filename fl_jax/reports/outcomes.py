"""Figures of what runs achieved: learning curves, and WER against noise, ε and speaker."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter
from scipy import stats

from fl_jax.privacy.statement import all_secret, delta_text, rounded_up, seed_kind
from fl_jax.reports.drawing import Plot, panels, plain_number, wrapped
from fl_jax.reports.groups import Group, grouped, shared_labels

_MOST_POINTS = 200
_SPREAD = "Points are means over seeds, and bars their standard deviation."


class Speakers(NamedTuple):
    """Each test speaker's word errors, as a mean over seeds, and words."""

    errors: np.ndarray
    words: np.ndarray

    def interval(self) -> tuple[float, float]:
        """95% of the WERs of resampled speakers. One speaker's utterances are not independent."""
        if len(self.words) < 2:
            return np.nan, np.nan
        found = stats.bootstrap(
            self,
            lambda errors, words, axis: 100 * errors.sum(axis) / np.maximum(words.sum(axis), 1),
            n_resamples=2000,
            batch=100,
            paired=True,
            method="percentile",
            rng=np.random.default_rng(0),
        )
        return found.confidence_interval


def speakers_of(group: Group) -> Speakers | None:
    scores = [run.transcripts.scores_by_speaker() for run in group.runs if run.transcripts]
    counts = [[(own["word_errors"], own["words"]) for own in run.values()] for run in scores]
    return Speakers(*np.mean(counts, axis=0).T) if counts else None


def learning_curves(groups: Sequence[Group]) -> Iterator[Plot]:
    for section, members in grouped(groups, lambda group: group.section).items():
        legend_rows = -(-len(members) // 2) if len(members) > 1 else 0
        figure, (loss, wer) = panels(2, 2, height=3 + 0.18 * legend_rows)
        for group in members:
            loss.plot(*_curve(group, "loss"), linewidth=1.2, label=wrapped(group.name, 90))
            wer.plot(*_curve(group, "dev_wer"), marker="o", markersize=3, linewidth=1.2)
        loss.set(xlabel="round", ylabel="training loss")
        wer.set(xlabel="round", ylabel="dev WER, %")
        if legend_rows:
            figure.legend(loc="outside lower center", ncols=2)
        caption = f"Means over seeds. Long runs are averaged down to {_MOST_POINTS} points."
        yield Plot(f"learning_{section}", f"Learning curves: {section}", caption, figure)


def wer_against_noise(groups: Sequence[Group]) -> Iterator[Plot]:
    finished = (group for group in groups if len(group.wers))

    def all_but_amount(group: Group) -> Hashable:
        """One σ_DP costs a model less if the noise is correlated, so each kind has its panel."""
        privacy = group.config.privacy
        rest = group.apart_from("clipping.", "privacy.", "sampling")
        return rest, privacy.noise, privacy.separation

    alike = grouped(finished, all_but_amount)
    sets = [own for own in alike.values() if len({group.privacy["sigma"] for group in own}) > 1]
    if not sets:
        return
    figure, axes = panels(len(sets), 2)
    for ax, members in zip(axes, sets, strict=True):
        # Levels stand evenly, since 0 has no place on a log scale.
        levels = sorted({group.privacy["sigma"] for group in members})
        for label, series in _by_clipping(members).items():
            _draw_wers(ax, [levels.index(g.privacy["sigma"]) for g in series], series, label)
        ax.set_xticks(range(len(levels)), map(plain_number, levels))
        _finish(ax, members, "σ_DP")
        if ax is not axes[0]:
            ax.sharey(axes[0])
    axes[0].autoscale()
    yield Plot("wer_against_noise", "WER against noise, by clipping", _SPREAD, figure)


def wer_against_epsilon(groups: Sequence[Group]) -> Iterator[Plot]:
    private = [group for group in groups if len(group.wers) and group.privacy["epsilon"]]
    if len(private) + any(group.starting_wer() for group in private) < 2:
        return
    ignored = ("clipping.", "privacy.noise_multiplier", "privacy.sigma", "privacy.epsilon")
    sets = grouped(private, lambda group: group.apart_from(*ignored)).values()
    figure, axes = panels(len(sets), 2)
    for ax, members in zip(axes, sets, strict=True):
        for label, series in _by_clipping(members).items():
            _draw_wers(ax, [g.privacy["epsilon"] for g in series], series, label)
        ax.set_xscale("log")
        ticks = {rounded_up(g.privacy["epsilon"]): g.privacy["epsilon"] for g in members}
        ax.set_xticks(list(ticks.values()), list(ticks))
        ax.xaxis.set_minor_formatter(NullFormatter())
        seed = seed_kind(all_secret(group.privacy["secret_seed"] for group in members))
        delta = delta_text(members[0].privacy["delta"])
        _finish(ax, members, f"the model's own ε, at δ = {delta} ({seed} seed)")
    yield Plot("wer_against_epsilon", "WER against ε", _SPREAD, figure)


def wer_by_speaker(groups: Sequence[Group]) -> Iterator[Plot]:
    scored = [(group, found) for group in groups if (found := speakers_of(group))]
    if not scored:
        return
    figure, (each, overall) = panels(2, 2, height=max(3, 0.8 + 0.3 * len(scored)))
    for row, (_, found) in enumerate(scored):
        wers = np.sort(100 * found.errors / np.maximum(found.words, 1))
        each.stairs(wers, np.linspace(0, 100, len(wers) + 1), baseline=None, color=f"C{row}")
        overall.hlines(row, *found.interval(), color=f"C{row}")
        overall.plot(100 * found.errors.sum() / max(found.words.sum(), 1), row, "o", c=f"C{row}")
    each.set(xlabel="test speakers from best to worst, %", ylabel="WER, %")
    overall.set_yticks(range(len(scored)), [wrapped(group.name) for group, _ in scored], size=8)
    overall.set(xlabel="test WER, %", ylim=(len(scored) - 0.5, -0.5))
    caption = "Left: each speaker's WER. Right: all, with a 95% bootstrap interval over speakers."
    yield Plot("wer_by_speaker", "WER by speaker", caption, figure)


def _curve(group: Group, key: str) -> tuple[list[float], list[float]]:
    width = -(-max(len(run.metrics) for run in group.runs) // _MOST_POINTS) or 1
    bins = collections.defaultdict(list)
    for line in (line for run in group.runs for line in run.metrics):
        # A round that nobody joined logs a loss of 0.
        if line.get(key) is not None and (key != "loss" or line["steps"]):
            bins[(line["round"] - 1) // width].append((line["round"], line[key]))
    means = [np.mean(bins[index], axis=0) for index in sorted(bins)]
    return [mean[0] for mean in means], [mean[1] for mean in means]


def _by_clipping(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """A series for each rule, and for each C that dev did not choose."""
    bounds = {g: g.config.clipping.bound for g in groups if "clipping.bound" not in g.tuned}
    shown = bounds if len(set(bounds.values())) > 1 else {}
    return grouped(groups, lambda g: g.clipping + (f", C = {shown[g]:g}" if g in shown else ""))


def _draw_wers(ax: Axes, places: Sequence[float], series: Sequence[Group], label: str) -> None:
    points = sorted((x, g.wers.mean(), g.spread) for x, g in zip(places, series, strict=True))
    ax.errorbar(*zip(*points, strict=True), marker="o", markersize=4, capsize=3, label=label)


def _finish(ax: Axes, members: Sequence[Group], x_label: str) -> None:
    if (start := members[0].starting_wer()) is not None:
        ax.axhline(start, color="grey", linestyle="--", linewidth=1, label="starting model")
    ax.set(xlabel=x_label, ylabel="test WER, %", title=wrapped(shared_labels(members)))
    ax.legend()
