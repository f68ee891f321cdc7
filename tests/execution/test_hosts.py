"""Two processes on loopback, with two CPU devices each."""

import json
import signal
import sys

import jax
import pytest
from numpy.testing import assert_allclose

from fl_jax import run
from fl_jax.config.files import load_config
from fl_jax.execution import processes
from fl_jax.runs.checkpoints import saved_rounds
from tests.execution.loopback import run_two, srun
from tests.small_runs import (
    KNOWN_SEED,
    SIGNALLED,
    WAITING_FOR_SAVES,
    WITHOUT_TORCH,
    lines,
    small,
    weights,
)

PLAIN = f"""{WITHOUT_TORCH}
from fl_jax.cli.main import main
sys.exit(main(sys.argv[1:]))
"""
# To give up on a dead process sooner.
HASTE = "import fl_jax.execution.processes as x; x._PATIENCE.update(heartbeat_timeout_seconds=15)"
IMPATIENT = PLAIN.replace("sys.exit(", f"{HASTE}\nsys.exit(")


def run_both(overrides, first=("-c", PLAIN), second=("-c", PLAIN)):
    def arguments(address, index):
        hosts = ["hosts.count=2", f"hosts.coordinator={address}", f"hosts.index={index}"]
        return [*(first, second)[int(index)], "run", "lamb_perlayer", *overrides, *hosts]

    return run_two(arguments)


def test_two_processes_outlive_a_kill_and_give_the_result_of_one(corpus, tmp_path_factory):
    tmp_path, alone, secret = (tmp_path_factory.mktemp("run") for _ in range(3))
    run("lamb_perlayer", small(corpus, alone, KNOWN_SEED, "diagnostics.every=4"))
    sharded = ["devices=4", "speed.devices_per_client=2", "rounds=2", "splits.dev=null"]
    results = run_both(small(corpus, secret, *sharded))
    assert [status for *_, status in results] == [0, 0], results
    overrides = small(corpus, tmp_path, KNOWN_SEED, "devices=4")
    # With the usual patience, it would send its heartbeats too seldom for the other.
    hasty = SIGNALLED.replace("sys.exit(", f"{HASTE}\nsys.exit(")
    killer = ("-c", hasty, "fl_jax.training.rounds", "_finish", "4", str(int(signal.SIGKILL)))
    writer = ("-c", WAITING_FOR_SAVES + IMPATIENT)
    (out, _, survivor), (*_, killed) = run_both(overrides, writer, killer)
    assert (out, survivor != 0, killed) == ("", True, -signal.SIGKILL)
    assert saved_rounds(tmp_path / "checkpoints") == [2]

    first, second = run_both([*overrides, "diagnostics.every=4"])
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    assert (len(first[0].splitlines()), second[0]) == (3, "")
    assert "Resuming" in first[1]
    assert_allclose(weights(tmp_path), weights(alone), atol=1e-4)
    for ours, theirs in zip(*(lines(f / "metrics.jsonl") for f in (tmp_path, alone)), strict=True):
        for text in ("dev_data", "dev_normalizer"):
            assert ours.pop(text, None) == theirs.pop(text, None)
        assert ours == pytest.approx(theirs, rel=0.01)
    ours, theirs = (lines(f / "diagnostics.jsonl")[-1]["layers"] for f in (tmp_path, alone))
    assert ours["head.kernel"] == pytest.approx(theirs["head.kernel"], rel=0.02)
    summary = json.loads((tmp_path / "summary.json").read_text())
    expected = json.loads((alone / "summary.json").read_text())
    assert summary["privacy"] == expected["privacy"]
    assert summary["speed"]["padding_share"] == expected["speed"]["padding_share"]


def test_every_process_names_the_same_default_folder():
    def out(index):
        return load_config("central", ["hosts.coordinator=a:1", "hosts.count=2", index]).out

    assert out("hosts.index=0") == out("hosts.index=1") == "runs/central"


def test_cpu_processes_make_their_first_exchanges_as_they_join(monkeypatch):
    steps = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: steps.append("joined"))
    monkeypatch.setattr(processes, "_connect_gloo", lambda: steps.append("connected"))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(sys, "__stdout__", None)
    processes.join(coordinator="127.0.0.1:1", count=2, index=0)
    assert steps == ["joined", "connected"]


def test_a_study_stops_on_one_tasks_warning_and_goes_on_past_a_failure(corpus, tmp_path):
    (study := tmp_path / "study.yaml").write_text(
        "extends: lamb_perlayer\ngrid: {size: {none: {cohort_size: 999}, some: {}}}"
    )
    given = ["sweep", study, *small(corpus, tmp_path / "out", "rounds=2", "devices=4")]

    def under_srun(second):
        return run_two(lambda _, index: [*(("-c", PLAIN), second)[int(index)], *given], srun)

    warned = ("-c", SIGNALLED, "fl_jax.training.rounds", "_finish", "1", str(int(signal.SIGUSR1)))
    results = under_srun(warned)
    assert [status for *_, status in results] == [128 + signal.SIGUSR1] * 2, results
    assert [saved_rounds(x) for x in tmp_path.glob("out/*/*/checkpoints")] == [[1]]
    first, second = under_srun(("-c", PLAIN))
    assert (first[2], second[2], second[0]) == (1, 1, ""), first[1] + second[1]
    assert "4 × cpu. Resuming" in first[1]
    arms = json.loads((tmp_path / "out/study.json").read_text())["arms"]
    assert [arm["seeds"] for arm in arms] == [0, 1]
