"""Figures of what runs achieved: learning curves, and WER against noise, ε, bytes and speaker.

One figure never holds scores on different speech.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from matplotlib.transforms import offset_copy

from fl_jax.evaluation.reports import wording
from fl_jax.evaluation.reports.drawing import Plot, column, few_at_a_time, label, look, plain_number
from fl_jax.evaluation.reports.groups import Group, grouped, named, shared_labels
from fl_jax.evaluation.reports.tables import Row, describe
from fl_jax.privacy.accounting.caveats import scope_kind
from fl_jax.privacy.accounting.statement import all_secret, delta_text, rounded_up, seed_kind
from fl_jax.runs.scored_data import ScoredData

_MOST_POINTS = 200
_MEASURES = {"loss": "training loss", "dev_wer": "dev WER, %"}
_SPREAD = "Points are means over seeds, and bars their standard deviation."


def learning_curves(groups: Sequence[Group]) -> Iterator[Plot]:
    for own in grouped(groups, lambda group: group.section).values():
        for members in _figures(own, lambda x: (x.runs[0].dev_data, x.test_data.fingerprint)):
            yield from _learning(members, members[0].section)


def _learning(members: Sequence[Group], section: str) -> Iterator[Plot]:
    """A panel for each measure that has a point yet."""
    curves = {key: {group: _curve(group, key) for group in members} for key in _MEASURES}
    if not (shown := [key for key, each in curves.items() if any(each.values())]):
        return
    figure, axes = column(*[1.6] * len(shown))
    data, points = members[0].runs[0].dev_data, list[Row]()
    for ax, key in zip(axes, shown, strict=True):
        about = {"measure": key, "data": str(data) if key == "dev_wer" else "training"}
        for series, (exact, words, group) in enumerate(named(members)):
            curve = curves[key][group]
            # From the end, so that the final score has a marker.
            marked = list(range(len(curve)))[:: -max(len(curve) // 8, 1)]
            ax.plot(
                list(curve), list(curve.values()), label=words, markevery=marked, **look(series)
            )
            points += [{"runs": exact, **about, "round": x, "value": y} for x, y in curve.items()]
        ax.set(xlabel="round", ylabel=_MEASURES[key])
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes[-1].sharex(axes[0])
    axes[0].update_datalim([(x["round"], 0) for x in points], updatey=False)
    axes[0].autoscale_view()
    losses = [x["value"] for x in points if x["measure"] == "loss"]
    if losses and 0 < 30 * min(losses) < max(losses):
        axes[0].set_yscale("log")
        axes[0].yaxis.set_major_formatter(plain_number)
        axes[0].minorticks_off()
    _label(figure, data if "dev_wer" in shown else None, members)
    caption = f"Means over seeds. Long runs are averaged down to {_MOST_POINTS} points."
    name, title = f"learning_{section}", f"Learning curves: {wording.name(section)}"
    yield Plot(name, title, caption, figure, points, describe(shared_labels(members)))


def wer_against_noise(groups: Sequence[Group]) -> Iterator[Plot]:
    def all_but_amount(group: Group) -> Hashable:
        """One σ_DP costs a model less if the noise is correlated, so each kind has its figure."""
        privacy = group.config.privacy
        rest = group.apart_from("clipping.", "privacy.", "sampling")
        return rest, privacy.noise, privacy.separation

    for members in grouped((x for x in groups if len(x.wers)), all_but_amount).values():
        # Levels stand evenly, since 0 has no place on a log scale.
        if len(levels := sorted({group.privacy["sigma"] for group in members})) < 2:
            continue
        figure, points = _wers(members, {g: levels.index(g.privacy["sigma"]) for g in members})
        figure.axes[0].set_xticks(range(len(levels)), map(plain_number, levels))
        figure.axes[0].set_xlabel(wording.NOISE)
        yield Plot("wer_against_noise", "WER against noise", _SPREAD, figure, points)


def wer_against_epsilon(groups: Sequence[Group]) -> Iterator[Plot]:
    spent = {group: group.as_chosen for group in groups}
    private = [group for group in groups if len(group.wers) and spent[group]["epsilon"]]
    ignored = ("clipping.", "privacy.noise_multiplier", "privacy.sigma", "privacy.epsilon")
    alike = grouped(private, lambda group: group.apart_from(*ignored)).values()
    for members in (own for own in alike if len(own) > 1 or own[0].starting_wer() is not None):
        figure, points = _wers(members, {group: spent[group]["epsilon"] for group in members})
        ax = figure.axes[0]
        ax.set_xscale("log")
        ticks = {rounded_up(spent[g]["epsilon"]): spent[g]["epsilon"] for g in members}
        ax.set_xticks(list(ticks.values()), list(ticks))
        ax.minorticks_off()
        seed = seed_kind(all_secret(spent[group]["secret_seed"] for group in members))
        scope = scope_kind("; ".join(x for g in members for x in spent[g].get("scope", ())))
        delta = delta_text(members[0].privacy["delta"])
        ax.set_xlabel(f"ε at δ = {delta} ({seed} seed)\n{scope}".strip())
        yield Plot("wer_against_epsilon", "WER against ε", _SPREAD, figure, points)


def wer_against_bytes(groups: Sequence[Group]) -> Iterator[Plot]:
    def per_client(group: Group) -> int:
        line = next(line for run in group.runs for line in run.metrics if line["clients"])
        return line.get("bytes_sent", 0) // line["clients"]

    counted = (group for group in groups if group.bytes_sent)
    alike = _figures(counted, lambda group: (group.section, group.test_data))
    for members in (x for x in alike if len(set(map(per_client, x))) > 1):
        figure, (ax,) = column(2.1)
        points = []
        for series, (_, words, group) in enumerate(named(members)):
            sent, style = group.bytes_sent or 0, look(series)
            style["linestyle"] = ""
            ax.errorbar(sent, group.wers.mean(), group.spread, capsize=2, label=words, **style)
            points.append(_point(group) | {"bytes_sent": group.bytes_sent})
        ax.set(xscale="log", xlabel="sent by all clients in all rounds", ylabel="test WER, %")
        low, high = ax.get_xlim()
        ax.set_xlim(low / 2, high * 2)
        ax.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 30 * low else (1, 3)))
        ax.xaxis.set_major_formatter(EngFormatter("B"))
        ax.minorticks_off()
        _label(figure, members[0].test_data, members)
        yield Plot("wer_against_bytes", "WER against bytes sent", _SPREAD, figure, points)


def wer_by_speaker(groups: Sequence[Group]) -> Iterator[Plot]:
    for members in _figures((x for x in groups if x.errors), lambda group: group.test_data):
        figure, (each, overall) = column(1.9, 0.5 + 0.12 * len(members))
        data, points = members[0].test_data, []
        scored = [(name, words, g.errors) for name, words, g in named(members) if g.errors]
        for series, (name, words, found) in enumerate(scored):
            wers = np.sort(100 * found.errors / np.maximum(found.words, 1))
            ranks = 100 * (np.arange(len(wers)) + 0.5) / len(wers)
            each.plot(ranks, wers, label=words, markevery=max(len(wers) // 8, 1), **look(series))
            low, high = found.interval() or (np.nan, np.nan)
            overall.hlines(series, low, high, color=look(series)["color"])
            overall.plot(found.wer(), series, **look(series))
            about = {"runs": name, "data": str(data)}
            points.append(about | {"rank": "all", "wer": found.wer(), "low": low, "high": high})
            points += [about | {"rank": rank, "wer": x} for rank, x in enumerate(wers, 1)]
        each.set(xlabel="speakers from best to worst, %", ylabel="WER, %", xlim=(0, 100))
        overall.set(xlabel="WER of all, %", yticks=[], ylim=(len(members) - 0.5, -0.5))
        overall.spines["left"].set_visible(False)
        _label(figure, data, members)
        caption = (
            "Above: each speaker's WER. Below: all, with a 95% interval over speakers. Intervals "
            "may overlap where the paired difference is clear."
        )
        shared = describe(shared_labels(members))
        yield Plot("wer_by_speaker", "WER by speaker", caption, figure, points, shared)


def _figures(groups: Iterable[Group], key: Callable[[Group], Hashable]) -> list[Sequence[Group]]:
    return [few for alike in grouped(groups, key).values() for few in few_at_a_time(alike)]


def _label(figure: Figure, data: ScoredData | None, groups: Sequence[Group]) -> None:
    shared = {key: value for key, value in shared_labels(groups).items() if key != "data"}
    label(figure, data and wording.speech(data), wording.settings(shared))


def _curve(group: Group, key: str) -> dict[float, float]:
    """By round."""
    width = -(-max(len(run.metrics) for run in group.runs) // _MOST_POINTS) or 1
    bins = collections.defaultdict(list)
    for run in group.runs:
        final = None  # The log has only every so many rounds' scores.
        if key == "dev_wer" and run.summary and "dev" in run.summary:
            final = run.summary["rounds"], run.summary["dev"]["wer"]
        for line in run.metrics:
            # A round that nobody joined logs a loss of 0.
            is_logged = line.get(key) is not None and (key != "loss" or line["steps"])
            if is_logged and not (final and line["round"] >= final[0]):
                bins[(line["round"] - 1) // width].append((line["round"], line[key]))
        if final:  # In a bin of its own, unless bins are single rounds.
            bins[final[0] - 1 if width == 1 else -1].append(final)
    return dict(sorted(np.mean(own, axis=0).tolist() for own in bins.values()))


def _by_clipping(groups: Sequence[Group]) -> dict[tuple[str, str], list[Group]]:
    """A series for each rule, and for each C that dev did not choose: by its kind and its words."""
    bounds = {g: g.config.clipping.bound for g in groups if "clipping.bound" not in g.tuned}
    shown = bounds if len(set(bounds.values())) > 1 else {}

    def names(group: Group) -> tuple[str, str]:
        rule = group.config.clipping
        return rule.kind, wording.clipping(rule) + f", bound {rule.bound:g}" * (group in shown)

    return grouped(groups, names)


def _wers(members: Sequence[Group], places: dict[Group, float]) -> tuple[Figure, list[Row]]:
    figure, (ax,) = column(2.1)
    data, points = members[0].test_data, list[Row]()
    each = _by_clipping(members)
    for series, ((_, words), own) in enumerate(each.items()):
        own.sort(key=places.__getitem__)
        means, spreads = [group.wers.mean() for group in own], [group.spread for group in own]
        xs = [places[group] for group in own]
        drawn = ax.errorbar(xs, means, spreads, capsize=2, label=words, **look(series))
        ax.autoscale_view()
        # A little to the side, or the bars would hide each other.
        aside = offset_copy(
            ax.transData, figure, 3 * (series - (len(each) - 1) / 2), units="points"
        )
        for artist in drawn.get_children():
            artist.set_transform(aside)
        points += [{"series": words} | _point(group) for group in own]
    if (start := members[0].starting_wer()) is not None:
        ax.axhline(start, color="grey", linewidth=0.7, label="starting model")
        points.append({"series": "starting model", "data": str(data), "wer": start})
    ax.set_ylabel("test WER, %")
    _label(figure, data, members)
    return figure, points


def _point(group: Group) -> Row:
    privacy = group.as_chosen
    return {
        "runs": group.name,
        "data": str(group.test_data),
        "wer": group.wers.mean(),
        "wer_std": group.spread if len(group.wers) > 1 else None,
        "seeds": len(group.wers),
        **{key: privacy.get(key) for key in ("sigma", "epsilon", "delta", "mu", "secret_seed")},
        "epsilon_scope": "; ".join(privacy.get("scope", ())),
        "own_epsilon": group.privacy["epsilon"],
    }
