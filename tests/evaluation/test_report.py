import base64
import dataclasses
import html
import json
import re
import shutil

import numpy as np
import pytest
import scipy.stats
from matplotlib.text import Text

import fl_jax
from fl_jax.cli.main import main
from fl_jax.evaluation.reports import layers, outcomes
from fl_jax.evaluation.reports import page as report_page
from fl_jax.evaluation.reports.groups import Group, Run, load_groups
from fl_jax.privacy.accounting.statement import statement
from fl_jax.runs.files import write_json
from fl_jax.studies import tables
from fl_jax.studies.cells import cells
from fl_jax.studies.study import load_study
from tests.small_runs import SMALL, lines

HOSTILE = "<script>$x^{"
STUDY = f"""
extends: lamb_perlayer
stages:
  seed:
    extends: central
    settings: {{rounds: 2, cohort_size: 2}}
  main:
    init_from: seed
    grid:
      privacy.noise_multiplier: [1, 2]
      clipping:
        global: {{clipping.kind: global, diagnostics.every: 4}}
        "{HOSTILE}": {{}}
"""


def arguments(corpus, out):
    return [*SMALL, f"data={corpus}", "partition.public_share=0.2", f"out={out}"]


@pytest.fixture(scope="module")
def study(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "study.yaml").write_text(STUDY)
    assert not fl_jax.sweep(folder / "study.yaml", arguments(corpus, folder / "out"))["failures"]
    return folder / "out"


def test_a_study_gets_one_page_that_holds_all_its_figures(study):
    page = (study / "report.html").read_text("utf-8")
    names = {path.stem for path in study.glob("figures/*.pdf")}
    assert names == {
        *("wer_against_noise", "wer_against_epsilon", "learning_seed", "learning_main"),
        *("wer_by_speaker", "gain", "layers_1", "layers_2", "bound_1", "bound_2"),
    }
    for name in names:
        assert base64.b64encode((study / f"figures/{name}.png").read_bytes()).decode() in page
        assert b"/Subtype /Image" not in (study / f"figures/{name}.pdf").read_bytes()
        assert len((study / f"figures/{name}.csv").read_bytes().splitlines()) > 2
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert "<script" not in page
    assert HOSTILE in html.unescape(page)


def test_every_run_writes_its_own_page_with_its_guarantee_and_transcripts(study):
    runs = list(study.glob("*/*/summary.json"))
    assert len(runs) == 5
    for summary in runs:
        page = html.unescape(summary.with_name("report.html").read_text("utf-8"))
        assert statement(json.loads(summary.read_bytes())["privacy"]) in page
        references = {row["reference"] for row in lines(summary.parent / "hypotheses/test.jsonl")}
        assert any(f"<td>{text}</td>" in page for text in references)


def test_the_figures_plot_the_runs_own_numbers(study):
    groups, _ = load_groups([study])
    wer = {(g.privacy["noise_multiplier"], g.config.clipping.kind): g.wers[0] for g in groups[1:]}
    (noise,) = outcomes.wer_against_noise(groups)
    rules = {"global clipping": "global", "per-layer clipping, shares by size": "per_layer"}
    for series in noise.figure.axes[0].containers:
        assert list(series[0].get_ydata()) == [wer[z, rules[series.get_label()]] for z in (1, 2)]
    (epsilon,) = outcomes.wer_against_epsilon(groups)
    for tick in epsilon.figure.axes[0].get_xticklabels():
        assert tick.get_position()[0] in {group.privacy["epsilon"] for group in groups}
        assert float(tick.get_text()) >= tick.get_position()[0]
    (gain,) = layers.gain_against_heterogeneity(groups)
    points = [series.get_xydata()[0] for series in gain.figure.axes[0].lines[:2]]
    gains = [wer[z, "global"] - wer[z, "per_layer"] for z in (1, 2)]
    assert [y for _, y in points] == [x["gain"] for x in gain.points] == pytest.approx(gains)
    (line,) = lines(groups[1].runs[0].folder.diagnostics)
    sizes, norms = np.array([(x["size"], x["update_norm"]) for x in line["layers"].values()]).T
    each = np.repeat(norms / sizes**0.5, sizes.astype(int))
    assert points[0][0] == pytest.approx(np.sqrt(np.mean(each**2)) / scipy.stats.gmean(each))


def test_figures_have_plain_words_and_their_captions_the_exact_ones(study):
    for paths in ([study], sorted(x.parent for x in study.glob("*/*/summary.json"))):
        for plot in report_page._plots(load_groups(paths)[0]):
            texts = [plot.title, *(text.get_text() for text in plot.figure.findobj(Text))]
            assert not re.search(r"\w=|[0-9a-f]{8}|\bdim\b|σ_DP|privacy\.", " ".join(texts))
    captions = re.findall("<figcaption>(.*?)<", (study / "report.html").read_text("utf-8"))
    assert re.search(r"test of synthetic \[\w{8}\].*privacy.noise_multiplier=2", captions[0])


def test_a_learning_curve_ends_with_the_final_score_and_has_no_empty_panel(study):
    (seed, *_), _ = load_groups([study])
    (run,) = seed.runs
    run.metrics = [{key: line[key] for key in ("round", "loss", "steps")} for line in run.metrics]
    (plot,) = outcomes.learning_curves([seed])
    final = [run.config.rounds, run.summary["dev"]["wer"]]
    assert plot.figure.axes[1].lines[0].get_xydata().tolist() == [final]
    run.summary = None
    (plot,) = outcomes.learning_curves([seed])
    assert [ax.get_ylabel() for ax in plot.figure.axes] == ["training loss"]


def test_the_studys_table_has_each_arms_paired_difference_and_its_data(study):
    first, *others = json.loads((study / "study.json").read_bytes())["arms"][1:]
    for arm in others:
        assert arm["paired_difference"] == pytest.approx(arm["test_wer"] - first["test_wer"])
        assert arm["paired_low"] <= arm["paired_difference"] <= arm["paired_high"]
    for name in ("runs.csv", "results.csv", "results.tex", "figures/wer_against_noise.csv"):
        assert "test of synthetic [" in (study / name).read_text("utf-8")


def test_several_runs_finished_or_not_share_a_page(study, tmp_path, capsys):
    first, second, *_ = sorted(study.glob("main/*/summary.json"))
    unfinished = shutil.copytree(second.parent, tmp_path / "unfinished")
    (unfinished / "summary.json").unlink()
    assert main(["report", str(first.parent), str(unfinished), "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    assert "<td>unfinished</td><td>4 of 4</td>" in (tmp_path / "report.html").read_text("utf-8")
    assert main(["report", str(tmp_path / "nothing")]) == 2


def test_runs_that_differ_only_in_their_bound_are_told_apart(study):
    groups, _ = load_groups([study])
    for group in groups[1:]:
        if group.config.clipping.per_layer:
            clipping = dataclasses.replace(group.config.clipping, kind="global", bound=7)
            group.runs[0].config = dataclasses.replace(group.config, clipping=clipping)
    (noise,) = outcomes.wer_against_noise(groups)
    labels = [series.get_label() for series in noise.figure.axes[0].containers]
    bounds = (f"{groups[1].config.clipping.bound:g}", "7")
    assert labels == [f"global clipping, bound {bound}" for bound in bounds]
    assert noise.points[2]["series"] == "global clipping, bound 7"


def test_a_users_rule_gets_a_series_for_each_of_its_options(study):
    groups, _ = load_groups([study])
    for group in groups[1:]:
        options = {"top": 1 if group.config.clipping.kind == "global" else 2}
        clipping = dataclasses.replace(group.config.clipping, kind="mine:Rule", options=options)
        group.runs[0].config = dataclasses.replace(group.config, clipping=clipping)
    (noise,) = outcomes.wer_against_noise(groups)
    labels = [series.get_label() for series in noise.figure.axes[0].containers]
    assert labels == ["Rule clipping, top 1", "Rule clipping, top 2"]


def test_groups_of_several_studies_and_stages_have_names_of_their_own(study, tmp_path):
    groups, _ = load_groups([study, shutil.copytree(study, tmp_path / "out")])
    assert len({group.name for group in groups}) == len(groups) == 10


def test_a_run_without_a_guarantee_speaks_for_its_group(study):
    (seed, private, *_), _ = load_groups([study])
    assert Group([*private.runs, *seed.runs], "", {}).privacy["epsilon"] is None


@pytest.mark.parametrize(
    ("change", "finished"),
    [
        ("main:evaluation.every=3", 5),
        ("main:client.steps=3", 1),
        ("main:rounds=5", 1),
        ("main:extrapolate.population=9999 main:extrapolate.cohort_size=99", 1),
        ("main:data={other}", 1),
        ("seed:rounds=5", 0),
    ],
)
def test_only_runs_as_the_study_describes_them_count(change, finished, study, corpus, tmp_path):
    report = json.loads((corpus / "report.json").read_bytes())
    (tmp_path / "report.json").write_text(json.dumps(report | {"fingerprint": "another"}))
    given = [*arguments(corpus, study), *change.format(other=tmp_path).split()]
    found = cells(load_study(study.parent / "study.yaml", given))
    assert sum(bool(cell.outcome()) for cell in found) == finished


@pytest.fixture
def copied(study, corpus, tmp_path):
    """Loads a copy of the study, with overrides."""
    out = shutil.copytree(study, tmp_path / "out")
    for record in out.glob("*/*/run.json"):
        record.write_text(record.read_text().replace(str(study), str(out)))
    return lambda *more: load_study(study.parent / "study.yaml", [*arguments(corpus, out), *more])


def test_runs_from_a_starting_model_that_was_replaced_no_longer_count(copied):
    seed, first, second, *_ = cells(copied())
    assert all(cell.outcome() for cell in cells(copied()))
    shutil.rmtree(seed.folder / "checkpoints/4/weights")
    shutil.copytree(first.folder / "checkpoints/4/weights", seed.folder / "checkpoints/4/weights")
    record = json.loads((second.folder / "run.json").read_bytes())
    del record["sources"]  # As an older release wrote it.
    (second.folder / "run.json").write_text(json.dumps(record))
    assert [bool(cell.outcome()) for cell in cells(copied())] == [True, False, True, False, False]
    with pytest.raises(fl_jax.UsageError, match="has changed since this run began from it"):
        first.config()


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_run_that_diverged_stands_while_its_settings_do(copied, has_begun):
    *_, last = cells(copied())
    (last.folder / "summary.json").unlink()
    write_json(last.folder / "divergence.json", {"round": 3, "reason": "NaN"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fl_jax.runs.folder.RunFolder.has_begun", lambda folder: has_begun)
        for change, stands in [("rounds=9", True), ("rounds=2", False), ("client.steps=3", False)]:
            *_, changed = cells(copied(f"main:{change}"))
            assert bool(changed.outcome()) == stands


def test_a_report_counts_a_run_that_diverged_as_all_wrong(copied):
    *_, last = cells(loaded := copied())
    (last.folder / "summary.json").unlink()
    write_json(last.folder / "divergence.json", {"round": 3, "reason": "NaN"})
    assert tables.write(loaded, {})["runs"][-1]["status"] == "diverged"
    *_, finished, diverged = groups = load_groups([loaded.out])[0]
    (noise,) = outcomes.wer_against_noise(groups)
    assert noise.points[-1]["wer"] == 100
    first_round = Run(last.folder)
    first_round.ledger = dataclasses.replace(first_round.ledger, rounds=0)
    assert 0 < first_round.guarantee["epsilon"] < diverged.privacy["epsilon"]
    both = Group([*finished.runs, *diverged.runs], "", {})
    assert both.wers.mean() == both.errors.wer() == pytest.approx((finished.wers[0] + 100) / 2)


def test_a_study_says_why_it_cannot_use_a_folder(study, corpus):
    def failures(change):
        given = [*arguments(corpus, study), change]
        found = fl_jax.sweep(study.parent / "study.yaml", given, cell=1)
        assert [arm["seeds"] for arm in found["arms"]] == [1, 0, 0, 0, 0]
        return "".join(found["failures"].values())

    assert "client.steps was 2 and is now 3" in failures("main:client.steps=3")
    assert "round 4 of its starting model, which has now taken 5" in failures("seed:rounds=5")
