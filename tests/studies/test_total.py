"""A study states the ε of all its runs on the same speakers."""

import json
import shutil

import pytest

import fl_jax
from fl_jax.cli.main import main
from tests.small_runs import SMALL, small
from tests.studies.test_budget import epsilon_of, rounds_of

RDP = "privacy.accountant=rdp"
STUDY = """
extends: lamb_perlayer
stages:
  first: {}
  later: {init_from: first, seeds: [0, 1]}
"""


def test_each_run_counts_once_and_one_without_noise_voids_the_total(
    finished, corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("fl_jax.studies.sweep.report", lambda out: out)
    (study := tmp_path / "study.yaml").write_text(STUDY)
    given = [*SMALL, "rounds=1", f"data={corpus}", f"out={tmp_path}/out"]
    given.append(f"first:init_from={finished[0]}")
    assert main(["sweep", str(study), *given]) == 0
    assert "all runs together: ε = " in capsys.readouterr().out
    found = json.loads((tmp_path / "out/study.json").read_text())
    setting = {"population": 40, "cohort_size": 6, "noise_multiplier": 0.61, "delta": 1e-5}
    expected = fl_jax.privacy_guarantee(**setting, rounds=4 + 1 + 2).epsilon
    assert found["total_epsilon"] == pytest.approx(expected, rel=1e-4)

    study.write_text(STUDY + "  plain: {settings: {privacy.noise_multiplier: 0}}\n")
    found = fl_jax.sweep(study, given)
    assert (found["total_epsilon"], "plain/seed=0" in found["reason"]) == (None, True)


def test_two_starting_models_at_one_path_both_count(study, corpus, tmp_path):
    start, text = tmp_path / "start", "extends: lamb_perlayer\ngrid: {server.learning_rate: [0.01]}"
    path, given = study(text, RDP, f"init_from={start}")
    for rate in (0.01, 0.02):
        fl_jax.run("lamb_perlayer", small(corpus, start, "rounds=1"))
        found = fl_jax.sweep(path, [*given, f"server.learning_rate={rate}"])
        start.rename(tmp_path / str(rate))
    assert found["total_epsilon"] == pytest.approx(epsilon_of(rounds_of(0.61, rounds=4)))

    (tmp_path / "0.02").rename(start)
    (advice,) = fl_jax.sweep(path, given)["failures"].values()
    assert ("has changed" in advice, "remove" in advice.lower()) == (True, False)


def test_a_start_that_once_lay_in_the_studys_folder_counts(study, tmp_path):
    path, given = study("extends: lamb_perlayer", RDP)
    fl_jax.sweep(path, given)
    old = (tmp_path / "out").rename(tmp_path / "old")
    found = fl_jax.sweep(path, [*given, f"init_from={old}/main/seed=0"])
    assert found["total_epsilon"] == pytest.approx(epsilon_of(rounds_of(0.61, rounds=2)))


def test_an_older_copy_of_a_run_lowers_no_total(study, tmp_path):
    path, given = study("extends: lamb_perlayer", RDP)
    fl_jax.sweep(path, given)
    stage = tmp_path / "out/main"
    old = shutil.copytree(stage, tmp_path / "out/old")
    with pytest.raises(fl_jax.UsageError, match="copies of one run"):
        fl_jax.sweep(path, [*given, "rounds=3"])
    old = old.rename(tmp_path / "old")
    fl_jax.sweep(path, [*given, "rounds=3"])
    newer = stage.rename(tmp_path / "newer")
    old.rename(stage)
    with pytest.raises(fl_jax.UsageError, match="an older copy has replaced it"):
        fl_jax.sweep(path, given)
    shutil.rmtree(stage)
    newer.rename(stage)
    found = fl_jax.sweep(path, [*given, "rounds=3"])
    assert found["total_epsilon"] == pytest.approx(epsilon_of(rounds_of(0.61, rounds=3)))
