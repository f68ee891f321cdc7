"""Folders that were moved or copied, and files that were cut short, emptied or lost."""

import json
import shutil

import pytest
from numpy.testing import assert_array_equal

import fl_jax
from fl_jax.cli.main import main
from fl_jax.evaluation.reports.groups import load_groups
from tests.small_runs import lines, small, weights

FILES = [
    "config.yaml",
    "run.json",
    "ledger.json",
    "summary.json",
    "tokenizer.json",
    "metrics.jsonl",
    "speed.jsonl",
    "diagnostics.jsonl",
    "hypotheses/test.jsonl",
    "checkpoints/4/ledger/metadata",
]
NEEDED_TO_GO_ON = {"run.json", "ledger.json", "tokenizer.json"}


def damage(path, how):
    data = path.read_bytes()
    path.unlink()
    if how != "missing":
        path.write_bytes({"cut": data[: len(data) // 2], "empty": b"", "zeros": b"\0\0\n"}[how])


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_gives_the_right_result_or_is_named(finished, tmp_path, capsys, name):
    for how in ("cut", "empty", "missing", "zeros"):
        copy = shutil.copytree(finished[0], tmp_path / how)
        damage(copy / name, how)
        status = main(["privacy", "--run", str(copy), "--json"])
        printed = capsys.readouterr()
        if name == "run.json":
            assert (status, "run.json is" in printed.err) == (2, True)
            continue
        assert json.loads(printed.out) == finished[1]["privacy"]
        ((group,), _) = load_groups([copy])
        assert group.privacy == finished[1]["privacy"]


@pytest.mark.parametrize("name", FILES)
def test_a_run_with_a_file_cut_short_goes_on_or_names_it(finished, corpus, tmp_path, capsys, name):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    damage(copy / name, "cut")
    status = main(["run", "lamb_perlayer", *small(corpus, copy)])
    if name in NEEDED_TO_GO_ON:
        assert (status, f"{name} is damaged" in capsys.readouterr().err) == (2, True)
    else:
        summary = json.loads((copy / "summary.json").read_text())
        assert (summary["privacy"], summary["test"]) == (
            finished[1]["privacy"],
            finished[1]["test"],
        )
    assert_array_equal(weights(copy), weights(finished[0]))


def test_a_report_survives_the_loss_of_every_log(finished, tmp_path):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    for name in FILES[5:]:
        damage(copy / name, "zeros")
    assert f"{finished[1]['test']['wer']:.1f}" in fl_jax.report(copy).read_text()


def test_an_older_copy_of_the_ledger_lowers_nothing(finished, corpus, tmp_path, capsys):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    longer = fl_jax.run("lamb_perlayer", small(corpus, copy, "rounds=5"))
    for name in ("ledger.json", "metrics.jsonl"):
        shutil.copy(finished[0] / name, copy)
    assert main(["privacy", "--run", str(copy), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == longer["privacy"]


def test_another_runs_checkpoint_is_refused(finished, corpus, tmp_path, capsys):
    noisier = tmp_path / "noisier"
    fl_jax.run("lamb_perlayer", small(corpus, noisier, "privacy.noise_multiplier=9", "rounds=1"))
    shutil.copytree(finished[0] / "checkpoints/4", noisier / "checkpoints/4")
    assert main(["privacy", "--run", str(noisier)]) == 2
    assert "not written by the run" in capsys.readouterr().err


def test_a_project_that_moved_whole_goes_on_where_it_now_is(
    finished, corpus, tmp_path, monkeypatch
):
    before, after = tmp_path / "before", tmp_path / "after ${x}"
    shutil.copytree(corpus, before / "corpus")
    shutil.copytree(finished[0], before / "start")
    command = small("corpus", "run", "init_from=start")
    monkeypatch.chdir(before)
    first = fl_jax.run("lamb_perlayer", [*command, "rounds=1"])
    monkeypatch.chdir(before.rename(after))

    assert fl_jax.evaluate("run")["cer"] == first["test"]["cer"]
    fl_jax.run("run/config.yaml", ["rounds=2"])
    (after / "start").rename(after / "renamed")
    fl_jax.run("lamb_perlayer", [*command, "rounds=3", "init_from=renamed"])
    assert (len(lines(after / "run/metrics.jsonl")), before.exists()) == (3, False)
    with pytest.raises(fl_jax.UsageError, match="init_from was"):
        fl_jax.run("lamb_perlayer", [*command, "rounds=4", "init_from=run"])

    (after / "corpus").rename(after / "elsewhere")
    with pytest.raises(fl_jax.UsageError, match=r"no longer at .*corpus.*--data"):
        fl_jax.evaluate("run")
