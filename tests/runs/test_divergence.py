"""A run that diverges stops, names the cause, and keeps its last sound checkpoint."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

from fl_jax.cli.main import main
from fl_jax.execution.placement import Placement
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.stored_run import TrainedRun
from fl_jax.training import rounds
from fl_jax.training.failures import DivergenceWatch
from tests.small_runs import small, weights


@pytest.mark.parametrize("fault", ["weights", "updates"])
def test_it_stops_with_its_last_sound_checkpoint(corpus, tmp_path, capsys, monkeypatch, fault):
    finish = rounds._finish

    def diverging(number, *rest):
        taken = finish(number, *rest)
        if number < 3:
            return taken
        if fault == "updates":
            return dataclasses.replace(
                taken, metrics=taken.metrics | {"clients": 3, "non_finite": 3}
            )
        broken = jax.tree.map(lambda x: x * np.inf, taken.state.params)
        return dataclasses.replace(taken, state=taken.state._replace(params=broken))

    monkeypatch.setattr(rounds, "_finish", diverging)
    overrides = small(corpus, tmp_path, "rounds=9", "checkpoint.every=1", "checkpoint.keep=1")
    assert main(["run", "lamb_perlayer", *overrides]) == 2
    said = capsys.readouterr().err
    assert f"diverged in round {3 if fault == 'weights' else 5}" in said
    assert (fault in said.rpartition("diverged")[2], "round 2 is kept" in said) == (True, True)
    assert saved_rounds(tmp_path / "checkpoints") == [2]
    assert np.isfinite(weights(tmp_path)).all()
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    ("counts", "stops"),
    [([(1, 1), (0, 0), (2, 1), (1, 1)] * 5, False), ([(1, 1), (0, 0), (1, 1)], True)],
)
def test_a_few_failed_updates_stop_only_a_run_that_has_had_no_other(counts, stops):
    watch = DivergenceWatch(Placement.on_first(1), last_round=len(counts))
    causes = [
        watch.cause(np.ones(1), {"round": number, "clients": clients, "non_finite": failed})
        for number, (clients, failed) in enumerate(counts, 1)
    ]
    assert (any(causes[:-1]), bool(causes[-1])) == (False, stops)


def test_weights_that_are_not_finite_are_never_exported(finished, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(finished[0], tmp_path / "run")
    stored = TrainedRun(run).weights
    stored["head.bias"][0] = np.nan
    monkeypatch.setattr("fl_jax.runs.stored_run.read_newest", lambda *_, **__: (4, [stored, None]))
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 2
    assert ("diverged" in capsys.readouterr().err, (tmp_path / "export").exists()) == (True, False)
