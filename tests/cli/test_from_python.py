"""The commands as Python calls."""

import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.data_prep.readers import synthetic
from fl_jax.runs.resuming import load_experiment
from fl_jax.studies.cells import cells
from fl_jax.studies.study import load_study
from tests.small_runs import SMALL

STRINGS = ["007", "null", "no", "1e3", "[a]", "{", "a: b", " a", "", '"a"', "${seed}", "é😀", "*"]


def test_a_dict_is_the_run_that_its_typed_overrides_are():
    typed = ["rounds=3", "client.epochs=1", "client.learning_rate=0.1", "data=a/b", "devices=null"]
    client = {"epochs": jnp.int32(1), "learning_rate": np.float32(0.1)}
    given = {"rounds": np.int64(3), "client": client, "data": Path("a/b"), "devices": None}
    assert load_experiment("lamb_perlayer", given) == load_experiment("lamb_perlayer", typed)


def test_lists_and_dicts_keep_their_values():
    options = {"sizes": np.array([1e-9, 2]), "on": np.True_, "names": ("no", Path("7"))}
    given = {"splits.train": ("a,b", "007"), "model": {"custom": "a:B", "options": options}}
    config = load_experiment("lamb_perlayer", given)
    assert config.splits.train == ["a,b", "007"]
    assert config.model.options == {"sizes": [1e-9, 2], "on": True, "names": ["no", "7"]}


@pytest.mark.parametrize("text", STRINGS)
def test_a_string_stays_a_string(text, tmp_path):
    given = {"model.custom": "a:B", "model.options.name": text, "data": text or "a"}
    (study := tmp_path / "study.yaml").write_text("extends: lamb_perlayer")
    (cell,) = cells(load_study(study, {f"main:{key}": x for key, x in given.items()}))
    for config in (load_experiment("lamb_perlayer", given), cell.config()):
        assert (config.model.options["name"], config.data) == (text, text or "a")


def test_prepare_returns_its_report(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "HELD_OUT_SPEAKERS", 2)
    report = fl_jax.prepare("synthetic", out=tmp_path / "a", speakers=3, splits=None)
    assert report == json.loads((tmp_path / "a/report.json").read_text())
    assert report["splits"]["train"]["speakers"] == 3


def test_export_returns_its_privacy(finished, tmp_path):
    privacy = fl_jax.export(finished[0], tmp_path / "model", allow_worse=True)
    assert json.loads(json.dumps(privacy)) == json.loads(
        (tmp_path / "model/privacy.json").read_text()
    )
    assert privacy["epsilon"] == finished[1]["privacy"]["epsilon"]


def test_plan_returns_what_the_command_prints(capsys):
    flags = "--sigma 1e-3 --rounds 200 --delta 1e-7 --populations 1e5 --cohort-sizes 1000"
    assert main(f"plan {flags} --accountant rdp --json".split()) == 0
    given = {"sigma": 1e-3, "rounds": np.int64(200), "delta": 1e-7, "accountant": "rdp"}
    found = fl_jax.plan(**given, populations=[1e5], cohort_sizes=np.array([1000]))
    assert json.dumps(found) + "\n" == capsys.readouterr().out


@pytest.mark.parametrize("source", ["--data {}", "--population 1000"])
def test_plan_prints_its_table_before_its_dry_run(source, corpus, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fl_jax.studies.planning.advice.dry_run", interrupt)
    flags = f"{source.format(corpus)} --epsilon 8 --accountant rdp privacy.noise=independent"
    assert main(["plan", *SMALL, *flags.split()]) == 130
    assert "noise left" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl_jax.run("lamb_perlayer", {"rouds": 2}), "Did you mean rounds"),
        (lambda: fl_jax.run("lamb_perlayer", {"rounds": 2.5}), "rounds"),
        (lambda: fl_jax.run("lamb_perlayer", {"clipping.kind": print}), "module:name"),
        (lambda: fl_jax.run("lamb_perlayer", "rounds=2"), "Give overrides as"),
        (lambda: fl_jax.sweep("iid", {"nowhere:rounds": 2}), "no stage nowhere"),
        (lambda: fl_jax.prepare("timit", "out"), "Choose from"),
        (lambda: fl_jax.prepare("synthetic", "out", speeches=3), "takes no speeches"),
        (lambda: fl_jax.prepare("manifest", "out", source="nowhere.csv"), "nowhere.csv"),
        (lambda: fl_jax.plan(population=100), "Give --epsilon"),
        (lambda: fl_jax.plan(population=0.5, epsilon=1), "whole number"),
        (lambda: fl_jax.plan(population=100, epsilon="1"), "must be a number"),
        (lambda: fl_jax.plan(data="nowhere", epsilon=1), "fl-jax prepare"),
        (lambda: fl_jax.plan(sigma=0.1), "Give --rounds, --delta"),
        (lambda: fl_jax.plan(sigma=0.1, rounds=1, delta=1e-9, sampling="all"), "sampling"),
        (lambda: fl_jax.export("nowhere", "out"), "nowhere"),
    ],
)
def test_a_mistake_is_a_value_error_and_writes_nothing(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        call()
    assert not list(tmp_path.iterdir())


def test_the_command_line_starts_without_jax():
    script = "import sys, fl_jax.cli.main; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
