"""Paths that look like URLs or patterns."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fl_jax
from fl_jax.cli.main import main
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.readers import synthetic
from fl_jax.paths import local_path
from tests.small_runs import small, weights, with_secret

URL = "store://bucket/x"  # No library knows this scheme.
ODD = "work [2027] a\\b ** ?"


@pytest.mark.parametrize(
    "command",
    [
        *(f"run lamb_perlayer {key}=URL" for key in ("out", "data", "init_from")),
        "run subwords tokenizer.text=URL",
        "run URL",
        "sweep URL",
        "sweep {study} out=URL",
        "prepare synthetic --out URL",
        "prepare manifest --source URL --out x",
        "prepare manifest --source {study} --speaker-map URL --out x",
        "prepare manifest --source {study} --data-root URL --out x",
        "export {run} --out URL",
        "export URL --out x",
        "report {run} --out URL",
        "report URL",
        "evaluate URL",
        "evaluate {run} --data URL",
        "evaluate {run} --lm URL",
        "compare {run} URL",
        "transcribe {run} URL",
        "attack {run} --export URL",
        "privacy --run URL",
        "plan --run {run} --plot URL",
        "plan --epsilon 1 --data URL",
    ],
)
def test_a_command_refuses_a_url_by_name(command, finished, tmp_path, monkeypatch, capsys):
    (study := tmp_path / "study.yaml").write_text("extends: lamb_perlayer")
    monkeypatch.chdir(tmp_path)
    assert main(command.replace("URL", URL).format(run=finished[0], study=study).split()) == 2
    said = capsys.readouterr().err
    assert (URL in said, "is a URL" in said, list(tmp_path.iterdir())) == (True, True, [study])


@pytest.mark.parametrize("given", [URL, Path(URL)])
def test_python_refuses_a_url(given):
    for call in (
        lambda: fl_jax.load_corpus(given, "train"),
        lambda: fl_jax.load_model(given),
        lambda: fl_jax.SpeechClients(given, "train", seconds=1),
        lambda: fl_jax.ClientStore(np.zeros(1)).save(given),
        lambda: fl_jax.ClientStore(np.zeros(1)).load(given),
    ):
        with pytest.raises(ValueError, match="is a URL"):
            call()


def test_a_folder_with_a_colon_is_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes:").mkdir()
    for name in ("notes:/run", "12:30/run", "a:b/run"):
        assert local_path(name) == Path(name)


def test_a_run_below_a_pattern_resumes_to_the_same_weights(finished, corpus, tmp_path):
    (tmp_path / ODD).mkdir()
    out = with_secret(tmp_path / ODD / "run")
    for rounds in (2, 4):
        fl_jax.run("lamb_perlayer", small(corpus, out, f"rounds={rounds}"))
    assert [path.name for path in tmp_path.iterdir()] == [ODD]
    assert_array_equal(weights(shutil.copytree(out, tmp_path / "plain")), weights(finished[0]))


def test_a_corpus_below_a_pattern_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "HELD_OUT_SPEAKERS", 1)
    for name in (ODD, "plain"):
        prepare("synthetic", tmp_path / name, speakers=1)
    odd, plain = (fl_jax.load_corpus(tmp_path / name, "train")[0] for name in (ODD, "plain"))
    assert_array_equal(odd.audio, plain.audio)
