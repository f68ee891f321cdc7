"""Writes report.html, which holds its own figures, and the figures as PNG and PDF."""

import base64
import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from rich.filesize import decimal

from fl_jax.errors import UsageError
from fl_jax.evaluation.reports import attacks, comparisons, layers, outcomes, tables
from fl_jax.evaluation.reports.drawing import STYLE, Item, Plot, as_files
from fl_jax.evaluation.reports.groups import Group, Run, grouped, load_groups
from fl_jax.paths import local_path
from fl_jax.privacy.accounting.statement import best_attack, statements
from fl_jax.runs import own_files

_MOST_IN_DETAIL = 4
_SAMPLES = 6
_PIXELS_PER_INCH = 140


def report(runs: str | Path | Sequence[str | Path], out: str | Path | None = None) -> Path:
    """Writes report.html and figures/, and returns the page's path.

    Args:
      runs: Folders of runs, finished or not, or of studies.
      out: A folder. The default is the run's or study's own or, for several, runs/report.
    """
    given = [runs] if isinstance(runs, str | Path) else runs
    paths = list(dict.fromkeys(local_path(path).resolve() for path in given))
    if not paths:
        raise UsageError("A report needs the folder of a run or of a study.")
    groups, studies = load_groups(paths)
    folder = local_path(out or (given[0] if len(paths) == 1 else "runs/report"))
    sections = {group.section for group in groups}
    own_files.require_free(folder, sections)
    figures, files, counts = [], dict[str, bytes](), collections.Counter[str]()
    with matplotlib.rc_context(STYLE):
        for plot in _plots(groups):
            counts[plot.name] += 1
            if counts[plot.name] > 1:
                plot = plot._replace(name=f"{plot.name}_{counts[plot.name]}")
            files |= as_files(plot)
            figures.append(_shown(plot, files[f"{plot.name}.png"]))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = templates.get_template("page.html").render(
        title=", ".join(path.name for path in paths) if len(paths) < 4 else f"{len(paths)} runs",
        results=list(_results(groups, studies)),
        several_test_sets=len({group.test_data for group in groups}) > 1,
        by_group=list(comparisons.by_speaker_group(groups)),
        small_note=tables.SMALL_NOTE,
        privacy=_privacy(groups),
        attacks=[
            {"run": name, "finding": " ".join(attacks.findings(found, claim["epsilon"]))}
            for name, found, claim in _attacked(groups)
        ],
        synthetic=any(group.runs[0].record["corpus"]["synthetic"] for group in groups),
        known_seed=any(g.privacy["epsilon"] and g.privacy["secret_seed"] is False for g in groups),
        figures=figures,
        diagnostics=[layers.totals(group) for group in groups if group.layers],
        most_in_detail=_MOST_IN_DETAIL,
        samples={g.name: rows for g in _some(groups) if (rows := _samples(g))},
    )
    own_files.replace_report(folder, sections, page, files)
    return folder / own_files.PAGE


def _plots(groups: Sequence[Group]) -> Iterator[Plot]:
    yield from outcomes.wer_against_noise(groups)
    yield from outcomes.wer_against_epsilon(groups)
    yield from outcomes.wer_against_bytes(groups)
    yield from outcomes.learning_curves(groups)
    yield from outcomes.wer_by_speaker(groups)
    yield from (attacks.roc_curve(*attacked) for attacked in _some(_attacked(groups)))
    yield from layers.gain_against_heterogeneity(groups)
    diagnosed = _some([group for group in groups if group.layers])
    for number, group in enumerate(diagnosed, 1):
        suffix = f"_{number}" if len(diagnosed) > 1 else ""
        yield layers.layer_maps(group, suffix)
        yield from layers.bound_terms(group, suffix)


def _some(items: Sequence[Item]) -> list[Item]:
    """A few, evenly from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(len(items), _MOST_IN_DETAIL))
    return [items[round(place)] for place in places]


def _shown(plot: Plot, png: bytes) -> dict[str, str]:
    """The caption gains the exact labels, which the figure itself leaves out."""

    def distinct(column: str) -> str:
        return "; ".join(dict.fromkeys(x[column] for x in plot.points if column in x))

    exact = {"Data": distinct("data"), "Runs": distinct("runs"), "Settings": plot.settings}
    caption = " ".join([plot.caption, *(f"{key}: {text}." for key, text in exact.items() if text)])
    words = {"name": plot.name, "title": plot.title, "caption": caption}
    width = f"{_PIXELS_PER_INCH * plot.figure.get_figwidth():.0f}"
    return words | {"png": base64.b64encode(png).decode(), "width": width}


def _results(groups: Sequence[Group], studies: Sequence[tables.Row]) -> Iterator[comparisons.Table]:
    for study in studies:
        for stage, table in tables.by_stage(study["arms"]).items():
            yield f"{study['title']} {stage}".strip(), table
    runs = (run for group in groups for run in group.runs if not group.in_study)
    for (dev, test), own in grouped(runs, lambda run: (run.dev_data, run.test_data)).items():
        yield f"On {dev}, and {test}" if dev else f"On {test}", list(map(_result, own))
    if settings := [_settings(group) for group in groups if group.differences]:
        yield "Settings", settings
    yield from comparisons.against_start(groups)
    yield from comparisons.differences(groups)


def _settings(group: Group) -> dict[str, str]:
    runs = ", ".join(run.folder.path.name for run in group.runs)
    return {"runs": runs, "settings that differ": tables.describe(group.differences)}


def _result(run: Run) -> dict[str, str]:
    summary = run.summary or {}
    row = {
        "run": run.folder.path.name,
        "rounds": f"{run.folder.last_logged_round()} of {run.config.rounds}"
        + ", diverged" * run.diverged,
        "parameters": f"{summary['parameters']:,}" if summary else "",
        "sent by clients": decimal(run.bytes_sent) if run.bytes_sent else "",
    }
    for split, rate in (("dev", "wer"), ("test", "wer"), ("test", "cer")):
        row[f"{split} {rate.upper()}"] = f"{summary[split][rate]:.1f}" if split in summary else ""
    return row


def _privacy(groups: Sequence[Group]) -> list[dict[str, str]]:
    rows = [{"runs": x.name, "each model's guarantee": _guarantee(x.privacy)} for x in groups]
    if any(group.privacy["epsilon"] is not None for group in groups):
        for row, privacy in zip(rows, (group.as_chosen for group in groups), strict=True):
            row["what it means"] = "" if privacy["epsilon"] is None else best_attack(privacy)
    return rows


def _attacked(groups: Sequence[Group]) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """The name, the attack's result and the guarantee of each run that has been attacked."""
    runs = (run for group in groups for run in group.runs)
    return [(x.folder.path.resolve().name, x.attack, x.guarantee) for x in runs if x.attack]


def _guarantee(privacy: dict[str, Any]) -> str:
    own, *others = statements(privacy)
    if earlier := privacy.get("composed_with"):
        own += f", with what {', '.join(Path(run).name for run in earlier)} spent"
    return "; ".join([own, *others])


def _samples(group: Group) -> list[dict[str, str]]:
    """Random utterances of the first seed: some that it got wrong, and as many that it did not."""
    if not (transcripts := group.runs[0].transcripts):
        return []
    shown = ("id", "speaker", "reference", "hypothesis")
    rows = [{key: row[key] for key in shown if key in row} for row in transcripts.rows]
    shuffled = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    wrong = [row for row in shuffled if row["reference"] != row["hypothesis"]]
    right = [row for row in shuffled if row["reference"] == row["hypothesis"]]
    return wrong[:_SAMPLES] + right[:_SAMPLES]
