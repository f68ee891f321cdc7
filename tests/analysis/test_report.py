import base64
import html
import json
import re
import shutil

import numpy as np
import pytest

import fl_jax
from fl_jax.analysis.report import layers, outcomes
from fl_jax.analysis.report.groups import load_groups
from fl_jax.cli.main import main
from fl_jax.privacy.statement import statement
from tests.training.small_runs import SMALL, lines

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


@pytest.fixture(scope="module")
def study(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "study.yaml").write_text(STUDY)
    given = [*SMALL, f"data={corpus}", "partition.public_share=0.2", f"out={folder / 'out'}"]
    assert not fl_jax.sweep(folder / "study.yaml", given)["failures"]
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
    wer = {(g.privacy["noise_multiplier"], g.clipping): g.wers[0] for g in groups[1:]}
    (noise,) = outcomes.wer_against_noise(groups)
    for series in noise.figure.axes[0].containers:
        assert list(series[0].get_ydata()) == [wer[z, series.get_label()] for z in (1, 2)]
    (epsilon,) = outcomes.wer_against_epsilon(groups)
    for tick in epsilon.figure.axes[0].get_xticklabels():
        assert tick.get_position()[0] in {group.privacy["epsilon"] for group in groups}
        assert float(tick.get_text()) >= tick.get_position()[0]
    (gain,) = layers.gain_against_heterogeneity(groups)
    points = [series[0].get_xydata()[0] for series in gain.figure.axes[0].containers]
    assert [y for _, y in points] == [wer[z, "global"] - wer[z, "dim"] for z in (1, 2)]
    (line,) = lines(groups[1].runs[0].folder.diagnostics)
    per_weight = [x["update_norm"] / x["size"] ** 0.5 for x in line["layers"].values()]
    assert points[0][0] == pytest.approx(np.log10(per_weight).std())


def test_the_interval_resamples_speakers_not_words():
    """100 speakers get all of 50 words wrong, and 400 none: the standard error is √(0.16/500)."""
    speakers = outcomes.Speakers(np.repeat([50, 0], [100, 400]), np.full(500, 50))
    assert speakers.interval() == pytest.approx((20 - 3.5, 20 + 3.5), abs=0.4)


def test_several_runs_finished_or_not_share_a_page(study, tmp_path, capsys):
    first, second, *_ = sorted(study.glob("main/*/summary.json"))
    unfinished = shutil.copytree(second.parent, tmp_path / "unfinished")
    (unfinished / "summary.json").unlink()
    assert main(["report", str(first.parent), str(unfinished), "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    assert "<td>unfinished</td><td>4 of 4</td>" in (tmp_path / "report.html").read_text("utf-8")
    assert main(["report", str(tmp_path / "nothing")]) == 2


def test_a_study_refuses_to_count_runs_with_other_settings(study, corpus):
    given = [*SMALL, f"data={corpus}", "partition.public_share=0.2", f"out={study}"]
    found = fl_jax.sweep(study.parent / "study.yaml", [*given, "main:client.steps=3"], cell=1)
    assert "client.steps was 2 and is now 3" in "".join(found["failures"].values())
