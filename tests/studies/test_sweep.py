"""The sweep's bookkeeping, with a formula in place of training. test_report.py trains a study."""

import csv
import importlib
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.files import STUDIES, shipped_names
from fl_jax.errors import Diverged
from fl_jax.evaluation.reports.tables import by_stage
from fl_jax.runs.files import write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.scored_data import ScoredData
from fl_jax.studies import tables
from fl_jax.studies.cells import cells
from fl_jax.studies.study import load_study

STUDY = """
extends: lamb_perlayer
stages:
  seed:
    grid: {size: &sizes {small: {}, wide: {model: {width: 128}}}}
  main:
    init_from: seed
    seeds: [0, 1, 2]
    grid: {size: *sizes, cohort_size: [2, 4]}
    tune: {server.learning_rate: [1, 2, 4]}
    published: [{size: wide, cohort_size: 4, wer: 12.5}]
"""
LARGER = {"epsilon": 4.2, "delta": 1e-9, "population": 7000, "cohort_size": 200}
PRIVACY = {"epsilon": 1.234, "delta": 0.001, "mu": 0.5, "extrapolated": LARGER}


@pytest.fixture
def trained(monkeypatch, tmp_path):
    """The configs that were run. Dev likes a rate equal to the cohort's size; test, a low one."""
    configs = []

    def train(config, opener, on_round):
        configs.append(config)
        if config.rounds == 13 and config.cohort_size == 4 and config.seed == 1:
            raise FloatingPointError("overflow")
        folder, rate = RunFolder(config.out), config.server.learning_rate
        if rate == 7 or (config.rounds == 14 and config.seed == 1):
            write_json(folder.divergence, {"round": 1, "reason": "NaN"})
            raise Diverged("NaN")
        scores = {"dev": {"wer": abs(rate - config.cohort_size)}, "privacy": PRIVACY}
        test = {"wer": 10 * rate + config.seed**2, "cer": 0}
        write_json(folder.summary, scores | {"rounds": config.rounds, "test": test})
        folder.metrics.write_text(f'{{"loss": {"null" if rate == 9 else 1}}}\n')

    monkeypatch.setattr("fl_jax.studies.tables._read_now", as_if_read)
    monkeypatch.setattr("fl_jax.studies.sweep.run_and_report", train)
    monkeypatch.setattr("fl_jax.runs.resuming.has_finished", lambda *run: True)
    monkeypatch.setattr("fl_jax.studies.cells._has_diverged", lambda *run: True)
    monkeypatch.setattr("fl_jax.studies.cells._changed_source", lambda *run: None)
    monkeypatch.setattr("fl_jax.studies.sweep.report", lambda out: out)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.yaml").write_text(STUDY)
    return configs


def table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_each_arm_chooses_on_dev_and_reports_its_seeds(trained, tmp_path):
    fl_jax.sweep("study.yaml", ["out=x"])
    assert len(trained) == 2 + 4 * (3 + 2)
    for config in trained[2:]:
        assert ("size=wide" in config.init_from) == (config.model.width == 128)
    rows = table(tmp_path / "x/results.csv")[2:]
    for row in rows:
        rate = int(row["cohort_size"])
        wers = [10 * rate + seed**2 for seed in range(3)]
        assert (row["server.learning_rate"], row["seeds"]) == (str(rate), "3")
        assert float(row["test_wer"]) == pytest.approx(statistics.mean(wers))
        assert float(row["test_wer_std"]) == pytest.approx(statistics.stdev(wers))
    assert [row["published_wer"] for row in rows] == ["", "", "", "12.5"]
    assert all(
        (r["chosen"] == "True") == bool(r["test_wer"]) for r in table(tmp_path / "x/runs.csv")
    )
    latex = (tmp_path / "x/results.tex").read_text()
    assert r"wide & 4 & 4 & 0.0 $\pm$ 0.0 & 41.7 $\pm$ 2.1 & 12.5 & 1.24 & 0.001 &" in latex
    assert r"4.2 at $\delta$ = 1e-09, for 200 of 7,000 clients & 3 & test of commands" in latex
    assert r"cohort\_size" in latex


def test_a_seed_takes_its_own_start_where_there_is_one(trained):
    fl_jax.sweep("study.yaml", ["out=x", "seed:seeds=0,2"])
    pairs = {(config.seed, config.init_from[-6:]) for config in trained if config.init_from}
    assert pairs == {(0, "seed=0"), (1, "seed=0"), (2, "seed=2")}


def test_it_resumes_and_extends(trained):
    first = fl_jax.sweep("study.yaml", ["out=x"])
    trained.clear()
    assert fl_jax.sweep("study.yaml", ["out=x"]) == first
    assert not trained
    fl_jax.sweep("study.yaml", ["out=x", "main:seeds=0,1,2,3"])
    assert [config.seed for config in trained] == [3] * 4


def test_a_job_array_in_any_order_takes_each_run_once(trained, capsys):
    assert main(["sweep", "study.yaml", "--list"]) == 0
    count = len(capsys.readouterr().out.splitlines())
    fl_jax.sweep("study.yaml", ["out=x"], cell=count - 1)
    assert len(trained) == 1 + 3 + 1  # its seed model, its arm's trials, itself
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: fl_jax.sweep("study.yaml", ["out=x"], cell=n), range(count)))
    assert len({config.out for config in trained}) == len(trained) == count
    assert main(["sweep", "study.yaml", "--cell", str(count)]) == 2


def test_it_outlives_runs_that_fail_or_diverge(trained, tmp_path, capsys):
    assert main(["sweep", "study.yaml", "out=x", "rounds=13", "main:server.learning_rate=9"]) == 1
    assert "overflow" in capsys.readouterr().err
    counts = [
        (r["seeds"], r["diverged"], r["unfinished"]) for r in table(tmp_path / "x/results.csv")
    ]
    assert counts[2:] == [("3", "3", "0"), ("2", "2", "1")] * 2


ONE_ARM = ["out=x", "size=wide", "main:cohort_size=4"]


def test_a_run_that_diverges_is_a_result_of_100_percent(trained):
    for _ in range(2):
        found = fl_jax.sweep("study.yaml", [*ONE_ARM, "main:rounds=14"])
        assert (found["failures"], len(trained)) == ({}, 1 + 3 + 2)
    arm = found["arms"][-1]
    assert (arm["seeds"], arm["diverged"], arm["unfinished"]) == (3, 1, 0)
    assert arm["test_wer"] == pytest.approx((40 + 100 + 44) / 3)


@pytest.mark.parametrize(("rates", "chosen"), [("7,9,500", "500"), ("7", "7")])
def test_dev_takes_a_run_that_diverged_only_where_all_did(trained, rates, chosen):
    found = fl_jax.sweep("study.yaml", [*ONE_ARM, f"main:server.learning_rate={rates}"])
    assert (found["failures"], found["arms"][-1]["tuned"]) == ({}, {"server.learning_rate": chosen})


def test_nothing_starts_from_a_run_that_diverged(trained):
    found = fl_jax.sweep("study.yaml", [*ONE_ARM, "seeds=0", "seed:server.learning_rate=7"])
    assert len(trained) == 1
    assert all("diverged" in reason for reason in found["failures"].values())


@pytest.mark.parametrize(
    "name",
    ["study.json", "runs.csv", "results.tex", "report.html", "figures/learning_main.pdf"],
)
def test_a_users_file_in_the_way_is_named_before_any_run(trained, tmp_path, name):
    (tmp_path / "x/figures").mkdir(parents=True)
    (tmp_path / "x" / name).write_text("{}")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(fl_jax.UsageError, match=name):
        fl_jax.sweep("study.yaml", ["out=x"])
    assert (trained, set(tmp_path.rglob("*"))) == ([], before)


def test_a_studys_folder_is_its_owners_alone_and_keeps_their_figures(trained, tmp_path):
    fl_jax.sweep("study.yaml", [*ONE_ARM, "seeds=0"])
    assert (tmp_path / "x").stat().st_mode & 0o777 == 0o700
    (tmp_path / "x/figures").mkdir()
    (own := tmp_path / "x/figures/wer_against_age.pdf").touch()
    assert not fl_jax.sweep("study.yaml", [*ONE_ARM, "seeds=0,1"])["failures"]
    assert own.exists()


def test_a_given_seed_model_replaces_the_seed_stage(trained):
    fl_jax.sweep("study.yaml", ["init_from=mine", "size=wide", "cohort_size=8", "seeds=5"])
    assert [(c.init_from, c.model.width, c.cohort_size, c.seed) for c in trained] == [
        ("mine", 128, 8, 5)
    ] * 3


def test_the_tables_follow_a_study_that_is_interrupted(trained, monkeypatch, tmp_path):
    def interrupt(config, *rest):
        if len(trained) == 2:
            raise KeyboardInterrupt
        train(config, *rest)

    train = (module := importlib.import_module("fl_jax.studies.sweep")).run_and_report
    monkeypatch.setattr(module, "run_and_report", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fl_jax.sweep("study.yaml", ["out=x"])
    assert [row["seeds"] for row in table(tmp_path / "x/results.csv")] == [*"110000"]


def test_no_axis_can_hide_a_column(trained, tmp_path):
    found = fl_jax.sweep("study.yaml", ["out=x", "seeds=0", "size=wide"])
    columns = {*table(tmp_path / "x/runs.csv")[0], *table(tmp_path / "x/results.csv")[0]}
    columns |= {*by_stage(found["arms"])["main"][0]}
    for axis in columns - {"size", "cohort_size", "server.learning_rate"}:
        (tmp_path / "study.yaml").write_text(f"extends: central\ngrid:\n  {axis}: {{a: }}", "utf-8")
        with pytest.raises(fl_jax.UsageError, match=re.escape(f"Rename the axis {axis}")):
            load_study("study.yaml")


def test_a_later_form_of_a_setting_replaces_an_earlier_one(trained, tmp_path):
    (tmp_path / "study.yaml").write_text(
        "extends: lamb_perlayer\nsettings: {privacy.sigma: 0.1, client.steps: 3}\n"
        "stages: {main: {settings: {client.epochs: 2}, grid: {x: {a: , b: {client.steps: 5}}}}}"
    )
    fl_jax.sweep("study.yaml", ["privacy.epsilon=8"])
    assert [(c.client.steps, c.client.epochs) for c in trained] == [(None, 2), (5, None)]
    assert {(c.privacy.sigma, c.privacy.epsilon) for c in trained} == {(None, 8)}


def test_labels_stay_text(trained, tmp_path):
    labels = "{'=1+1': {}, '../a & b': {}, '.. a & b': {}, é: {}}"
    (tmp_path / "study.yaml").write_text(f"extends: central\ngrid: {{x: {labels}}}", "utf-8")
    fl_jax.sweep("study.yaml", ["out=x"])
    assert len(list(tmp_path.glob("x/main/*/summary.json"))) == 4
    found = [row["x"] for row in table(tmp_path / "x/results.csv")]
    assert found == ["'=1+1", "../a & b", ".. a & b", "é"]
    assert r"../a \& b" in (tmp_path / "x/results.tex").read_text("utf-8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {rounds: [1]}", "needs `extends`"),
        ("extends: central\ngird: {}", "Did you mean grid"),
        ("extends: central\ngrid: {cohortsize: [1]}", "Did you mean cohort_size"),
        ("extends: central\ngrid: {rounds: [1, -1]}", "rounds=-1.*whole number"),
        ("extends: central\ngrid: {rounds: []}", "list of values"),
        ("extends: central\ngrid: {server: {beta1: [0.5]}}", "dotted key"),
        ("extends: central\ngrid: {seed: [1, 2]}", "Give `seeds`"),
        ("extends: central\ngrid: {rounds: [1]}\ntune: {rounds: [2]}", "both `grid` and `tune`"),
        ("extends: central\nseeds: [1, 1]", "seeds` that differ"),
        ("extends: central\ninit_from: later", "earlier stage"),
        ("extends: central\nsettings: {splits.dev: null}\ntune: {rounds: [1, 2]}", "on dev"),
        (STUDY.replace("size: *sizes, ", ""), "must have the axes of seed"),
        (f"extends: central\ngrid: { {a: [*range(10)] for a in 'abcdefghij'} }", "over 10,000"),
    ],
    ids=lambda value: re.sub(r"\W", "", value)[-20:],
)
def test_a_wrong_study_is_refused_before_any_run(text, message, trained, tmp_path):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.sweep("study.yaml")
    assert not trained


@pytest.mark.parametrize("name", shipped_names(STUDIES))
def test_the_arms_of_a_shipped_study_are_valid_and_differ(name):
    study = load_study(name, ["data=x", "seeds=0"])
    # A checked cell names only the stage of its starting model, and arms may differ in that model.
    runs = (f"{cell.check()} from {cell.starting_model()}" for cell in cells(study))
    configs = [re.sub(r"out='[^']*'", "", run) for run in runs]
    assert len(set(configs)) == len(configs) > 1


def test_the_papers_table_has_its_published_values():
    stage = load_study("paper_dp").stages["main"]
    published = [stage.published_wer(arm) for arm in stage.arms()]
    assert published[6:9] == [31.1, 21.2, 20.4]
    assert published.count(None) == 2


def test_the_manuals_commands_are_valid():
    manual = (Path(__file__).parents[2] / "docs/studies.md").read_text("utf-8").replace("\\\n", "")
    commands = re.findall(r"^fl-jax sweep (\w+) ([^#\n]+)", manual, re.MULTILINE)
    assert len(commands) == 3
    for name, overrides in commands:
        first, *_, last = cells(load_study(name, [*overrides.split(), "seeds=0"]))
        assert first.check() != last.check()


def test_a_shipped_study_moves_to_the_papers_scale():
    given = ["main:extends=paper/dp_global", "data=x", "init_from=y", "seeds=0", "clipping=dim"]
    study = load_study("imbalance", [*given, "privacy.sigma=3e-6", "server.learning_rate=1,2"])
    configs = [cell.check() for cell in cells(study) if str(cell).startswith("main")]
    assert {(c.model.preset, c.privacy.sigma) for c in configs} == {("baseline", 3e-6)}
    assert [c.server.learning_rate for c in configs] == [1, 2, 1, 2]


def as_if_read(run):
    """For the runs of `trained`, which have no ledger and no hypotheses."""
    data = ScoredData("commands", "0", "test", "standard")
    return tables._Finished(PRIVACY, None, data, None)


def test_a_starting_model_reaches_every_stage_where_none_makes_one():
    study = load_study("pretrained_clipping", ["data=x", "init_from=y"])
    assert [stage.settings["init_from"] for stage in study.stages.values()] == ["y", "y"]
