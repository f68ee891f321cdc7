import importlib.metadata
import json

import pytest

from fl_jax.cli.main import main
from tests.small_runs import small


def test_run_lists_the_shipped_names(capsys):
    assert main(["run"]) == 0
    assert {"lamb_perlayer", "speech_commands"} <= set(capsys.readouterr().out.split())


def test_a_first_run_prepares_synthetic_speech_and_prints_only_results(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments/lamb_perlayer.yaml").write_text("not: ours")
    assert main(["run", "lamb_perlayer", *small("null", "null", "synthetic.speakers=12")]) == 0
    printed = capsys.readouterr()
    out, scores, privacy = printed.out.splitlines()
    assert "on synthetic speech" in scores
    assert all(word in privacy for word in ("ε = ", "δ = 1e-05", "Poisson", "zero-out", "PLD"))
    assert (tmp_path / out / "summary.json").exists()
    assert all(word in printed.err for word in ("4/4", "loss", "dev WER", "ε ≤"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run lamb", "shipped"),
        ("run lamb_perlayer rouds=2", "rounds"),
        ("run speech_commands", "data="),
        ("run speech_commands data=nowhere", "fl-jax prepare"),
        ("run lamb_perlayer data={corpus}", "population (40"),
        ("run lamb_perlayer data={corpus} devices=9", "devices=9"),
        ("run lamb_perlayer data={corpus} splits.test=eval", "train, dev, test"),
        ("run lamb_perlayer data={corpus} cohort_size=2 out={corpus}", "not a run's"),
        ("prepare synthetic --out {corpus}", "not an empty folder"),
        ("prepare synthetic --out b\udcff", "not UTF-8"),
        ("run lamb_perlayer data=b\udcff", "not UTF-8"),
        ("prepare timit --out x", "invalid choice"),
        ("bench huge", "tiny, small"),
        ("bench cnn model.width=8", "only rounds, cohort_size and devices"),
        ("bench cnn cohort_size=1001", "population (1,000"),
        ("bench fedsgd --sweep", "is for speech"),
        ("train", "invalid choice"),
    ],
)
def test_a_mistake_gets_two_lines_and_status_2(
    arguments, message, corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.format(corpus=corpus).split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, list(tmp_path.iterdir())) == ("", [])
    assert len(printed.err.splitlines()) <= 2


@pytest.mark.parametrize(
    ("workload", "parameters"), [("tiny", 172_702), ("cnn", 1_626_442), ("fedsgd", 68_362)]
)
def test_bench_prints_json(workload, parameters, capsys, monkeypatch):
    monkeypatch.setattr("fl_jax.execution.placement.Placement.matmul_rate", lambda *_: 1e9)
    assert main(["bench", workload, "--json", "cohort_size=4", "rounds=1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["parameters"] == parameters
    assert {"seconds_per_round", "compile_seconds", "share_of_limit"} <= set(result)


def test_the_version_is_the_installed_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fl-jax {importlib.metadata.version('fl-jax')}\n"
