"""Commands replace what they wrote, in this release or an earlier one, and nothing else."""

import shutil
from pathlib import Path

import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.own_files import withdraw_report
from tests.small_runs import small

OLD_RUN = Path(__file__).parents[1] / "released/stored/6e9b9a6/finished"
USERS = {"figures/wer_against_age.pdf", "figures/learning_rate.png", "notes.txt"}
PLAN = "plan --sigma 0.01 --rounds 2 --delta 1e-5 --accountant rdp --populations 1e3 --plot"


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("fl_jax.evaluation.reports.page._plots", lambda groups: ())


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def save(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_new_report_removes_an_earlier_ones_files_alone(finished, tmp_path, no_figures, is_old):
    earlier = OLD_RUN if is_old else finished[0]
    shutil.copytree(earlier / "figures", tmp_path / "figures")
    shutil.copy(earlier / "report.html", tmp_path)
    save(tmp_path, *USERS)
    fl_jax.report(finished[0], tmp_path)
    assert files(tmp_path) == USERS | {"report.html"}


@pytest.mark.parametrize("page", [None, b"", b"\0\0\0"])
def test_a_run_whose_page_is_lost_or_damaged_gets_another(finished, tmp_path, no_figures, page):
    run = shutil.copytree(finished[0], tmp_path / "run")
    (run / "report.html").unlink() if page is None else (run / "report.html").write_bytes(page)
    assert "</html>" in fl_jax.report(run).read_text()
    assert not files(run / "figures")


@pytest.mark.parametrize("name", ["report.html", "figures/gain.png"])
def test_a_users_file_is_neither_withdrawn_nor_replaced(finished, corpus, tmp_path, name):
    run = shutil.copytree(finished[0], tmp_path / "run")
    withdraw_report(run)
    save(run, name, *USERS)
    before = files(run)
    withdraw_report(run)
    with pytest.raises(fl_jax.UsageError, match=name):
        fl_jax.report(run)
    with pytest.raises(fl_jax.UsageError, match=name):
        fl_jax.run("lamb_perlayer", small(corpus, run, "rounds=5"))
    assert (files(run), (run / name).read_text()) == (before, "mine")


def test_a_reports_new_folder_is_its_owners_alone(finished, tmp_path, no_figures):
    page = fl_jax.report(finished[0], tmp_path / "new")
    assert page.parent.stat().st_mode & 0o777 == 0o700


def test_scoring_keeps_another_systems_hypotheses(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    (run / "hypotheses/train.jsonl").write_text('{"id": "a", "hypothesis": "b"}\n')
    with pytest.raises(fl_jax.UsageError, match=r"train\.jsonl"):
        fl_jax.evaluate(run, split="train")
    with pytest.raises(fl_jax.UsageError, match=r"train\.jsonl"):
        fl_jax.compare(finished[0], run, split="train")


def test_a_plan_replaces_only_its_own_plot(tmp_path, capsys):
    def plot(name):
        return main([*PLAN.split(), str(tmp_path / name), "--cohort-sizes", "100"])

    save(tmp_path, "a.csv", "b.svg", "c.png")
    assert [plot("a.svg"), plot("b.svg"), plot("c.svg"), plot("c.svg")] == [2, 2, 0, 0]
    assert plot("c.png") == 2
    assert "a.csv" in capsys.readouterr().err
    assert {(tmp_path / name).read_text() for name in ("a.csv", "b.svg", "c.png")} == {"mine"}
