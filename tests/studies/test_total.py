"""A study states the ε of all its runs on the same speakers."""

import json
import shutil

import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.studies.study import load_study
from fl_jax.studies.total import total
from tests.small_runs import SMALL, small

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

    # The later runs still hold what the first model learnt, and nothing in the study counts it.
    first = tmp_path / "out/first/seed=0"
    kept = first.rename(tmp_path / "kept")
    fl_jax.run("lamb_perlayer", small(corpus, first, "rounds=1"))
    assert "first/seed=0 was trained anew" in total(load_study(study, given))["reason"]
    shutil.rmtree(first)
    kept.rename(first)

    study.write_text(STUDY + "  plain: {settings: {privacy.noise_multiplier: 0}}\n")
    found = fl_jax.sweep(study, given)
    assert (found["total_epsilon"], "plain/seed=0" in found["reason"]) == (None, True)
