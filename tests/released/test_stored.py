"""What a release stored opens whole: a corpus, a finished private run, and a killed one."""

import json
import shutil
from pathlib import Path

import pytest
import soundfile
import yaml

import fl_jax
from fl_jax.cli.main import main
from tests.small_runs import lines

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())
# Where the runs were made. Nothing is there now.
STARTED_FROM = "init_from=/srv/study/finished"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_same_privacy(found, expected):
    assert {key: found[key] for key in expected} == expected | {
        "epsilon": pytest.approx(expected["epsilon"], rel=1e-6)
    }


def test_the_corpus_opens():
    train, test = (fl_jax.load_corpus("corpus", split) for split in ("train", "test"))
    assert (len(train), len(train.speakers), len(test)) == (40, 16, 10)
    assert [utterance.text for utterance in test] == EXPECTED["finished"]["hypotheses"]
    assert (test[0].speaker, test[0].audio.shape) == ("test0", (5600,))
    assert abs(test[0].audio).max() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("run", ["finished", "half"])
def test_a_run_scores_the_same(run):
    scores = fl_jax.evaluate(run, data="corpus", split="test")
    heard = [row["hypothesis"] for row in lines(Path(scores["hypotheses"]))]
    assert (scores["wer"], heard) == (EXPECTED[run]["wer"], EXPECTED[run]["hypotheses"])
    soundfile.write("clip.wav", fl_jax.load_corpus("corpus", "test")[3].audio, 16_000)
    assert fl_jax.transcribe(run, ["clip.wav"]) == [heard[3]]


def test_the_killed_run_goes_on_to_the_same_losses_and_epsilon():
    summary = fl_jax.run("private.yaml", [STARTED_FROM, "rounds=6", "out=half"])
    assert_same_privacy(summary["privacy"], EXPECTED["whole"]["privacy"])
    assert summary["test"]["wer"] == EXPECTED["whole"]["wer"]
    found = lines(Path("half/metrics.jsonl"))
    for line, expected in zip(found, EXPECTED["whole"]["metrics"], strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-3)


def test_a_new_run_from_the_finished_one_takes_the_rounds_that_the_release_took():
    summary = fl_jax.run("private.yaml", ["init_from=finished", "rounds=6", "out=new"])
    assert summary["privacy"]["epsilon"] == pytest.approx(EXPECTED["whole"]["privacy"]["epsilon"])
    expected = [line["loss"] for line in EXPECTED["whole"]["metrics"]]
    found = [line["loss"] for line in lines(Path("new/metrics.jsonl"))]
    assert found == pytest.approx(expected, rel=2e-3)


def test_the_runs_state_the_same_epsilon(capsys):
    def stated(run):
        assert main(["privacy", "--run", run, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert_same_privacy(stated("finished"), EXPECTED["finished"]["privacy"])
    assert stated("half")["epsilon"] == pytest.approx(EXPECTED["whole"]["metrics"][3]["epsilon"])
    assert "ε = 1.78" in fl_jax.report(["finished", "half"], out="page").read_text()


def test_a_study_takes_every_key_that_the_release_wrote():
    settings = yaml.safe_load(Path("finished/config.yaml").read_text())
    settings |= {"data": "corpus", "init_from": None, "rounds": 1}
    Path("every_key.yaml").write_text(yaml.safe_dump(settings))
    Path("study.yaml").write_text("extends: every_key.yaml\n")
    found = fl_jax.sweep("study.yaml", ["out=study"], cell=0)
    assert (found["failures"], found["runs"][0]["status"]) == ({}, "finished")
