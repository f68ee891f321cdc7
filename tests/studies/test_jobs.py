"""Several runs at a time, and what a study will cost before it begins."""

import os
import signal
import time
from pathlib import Path

import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.cores import core_count
from fl_jax.signals import Interrupted, stop_signals
from fl_jax.studies import forecast, jobs
from fl_jax.studies.study import load_study

TWO_STAGES = """
extends: lamb_perlayer
settings: {privacy.accountant: rdp}
stages:
  first: {tune: {server.learning_rate: [0.01, 0.02]}}
  later: {init_from: first, seeds: [0, 1], settings: {privacy.epsilon: 9}}
"""
needs_two_cores = pytest.mark.skipif(core_count() < 2, reason="each job has a core of its own")


@needs_two_cores
def test_two_jobs_spend_what_the_dry_run_said(study, tmp_path, capsys):
    path, given = study(TWO_STAGES + "  wrong: {settings: {cohort_size: 999}}\n")
    given.remove("cohort_size=6")
    path.write_text(path.read_text().replace("rdp}", "rdp, cohort_size: 6}"))
    with pytest.raises(fl_jax.UsageError, match="999"):
        forecast.forecast(load_study(path, given), cell=4)
    assert not (tmp_path / "out").exists()
    found = fl_jax.sweep(path, given, jobs=2)
    assert list(found["failures"]) == ["wrong seed=0"]

    path.write_text(path.read_text().partition("  wrong")[0])
    planned = forecast.forecast(load_study(path, [*given, f"out={tmp_path}/other"]))
    assert planned["total_epsilon"] == pytest.approx(found["total_epsilon"])
    for plan, run in zip(planned["runs"], found["runs"], strict=False):
        assert plan["own_epsilon"] == pytest.approx(run["own_epsilon"])
        assert not run["chosen"] or plan["epsilon"] == pytest.approx(run["epsilon"])
        assert plan["seconds"] > 0
    assert main(["sweep", str(path), *given, "--dry-run"]) == 0
    assert capsys.readouterr().out.count(" done ") == 4
    assert not (tmp_path / "other").exists()


def test_a_dry_run_states_no_epsilon_that_the_study_would_not(study, monkeypatch):
    def planned(text, *overrides):
        return forecast.forecast(load_study(*study(text, *overrides)))

    monkeypatch.setattr(forecast, "dry_run", lambda *_: {"seconds": 1})
    found = planned(
        TWO_STAGES.replace(", settings: {privacy.epsilon: 9}", ""), "first:privacy.sigma=0"
    )
    assert [run["epsilon"] for run in found["runs"]] + [found["total_epsilon"]] == [None] * 5
    search = "extends: lamb_perlayer\ntune: {server.learning_rate: [1, 2]}"
    found = planned(search, "trials=10", "total_epsilon=8", "privacy.accountant=rdp")
    assert (found["seconds"], found["total_epsilon"]) == (10, pytest.approx(8, rel=0.02))


def test_gpus_are_divided_evenly(monkeypatch):
    monkeypatch.setattr(jobs, "_devices", lambda: ("gpu", 5))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,1,2,3,4")
    assert [x.environment["CUDA_VISIBLE_DEVICES"] for x in jobs.shares(2)] == ["7,1", "2,3"]
    with pytest.raises(fl_jax.UsageError, match="6 needs as many GPUs, and there are 5"):
        jobs.shares(6)


def until_stopped(scratch):
    """Each job notes its cores, and the last to do so warns the sweep."""
    notes = Path(os.environ["NOTES"])
    with stop_signals(deferred=True) as signals:
        (own := notes / str(os.getpid())).touch()
        if len(list(notes.iterdir())) == 2:
            os.kill(os.getppid(), signal.SIGUSR1)
        while not signals:
            time.sleep(0.01)
        own.write_text(" ".join(map(str, os.sched_getaffinity(0))))


@needs_two_cores
def test_jobs_have_cores_of_their_own_and_finish_saving_on_the_sweeps_signal(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path))
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    with pytest.raises(Interrupted) as stopped:
        jobs.in_each_job(until_stopped, jobs.shares(2))
    first, second = (set(note.read_text().split()) for note in tmp_path.iterdir())
    assert (stopped.value.signal_number, first & second) == (signal.SIGUSR1, set())
    assert len(first) == len(second) == core_count() // 2


def test_a_dry_run_states_no_less_than_its_folder_has_spent(study, monkeypatch):
    monkeypatch.setattr(forecast, "dry_run", lambda *_: {"seconds": 1})
    text = "extends: lamb_perlayer\nsettings: {privacy.accountant: rdp}\nseeds: [0]"
    spent = fl_jax.sweep(*study(text, "rounds=2"))["total_epsilon"]
    same = forecast.forecast(load_study(*study(text, "rounds=2")))
    assert same["total_epsilon"] == pytest.approx(spent)
    for less in (["rounds=1"], ["rounds=2", "privacy.noise_multiplier=5"]):
        found = forecast.forecast(load_study(*study(text, *less)))
        assert [found["total_epsilon"], found["runs"][0]["epsilon"]] == [None, None]
