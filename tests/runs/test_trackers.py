"""Weights & Biases and MLflow are stood in for, so nothing leaves the machine."""

import collections
import contextlib
import os
import shutil
import signal
import sys
import threading
from unittest import mock

import pytest

import fl_jax
from fl_jax.errors import Diverged
from fl_jax.runs.folder import RunFolder
from fl_jax.training.trackers import tracking as trackers
from tests.small_runs import lines, small

TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture
def services(monkeypatch):
    wandb, mlflow = mock.MagicMock(), mock.MagicMock()
    mlflow.MlflowClient().create_run.return_value.info.run_id = "the-id"
    mlflow.entities.Metric = collections.namedtuple("Metric", "key value timestamp step")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    monkeypatch.setattr(os, "environ", {k: x for k, x in os.environ.items() if k not in TELEMETRY})
    return wandb, mlflow.MlflowClient()


def test_each_gets_every_round_and_no_name_and_a_resumed_run_keeps_its_place(
    services, corpus, tmp_path
):
    (wandb, mlflow), seen = services, []
    for rounds in (2, 4):
        settings = small(corpus, tmp_path, f"rounds={rounds}", "trackers=WandB,mlflow")
        fl_jax.run("lamb_perlayer", settings, on_round=seen.append)
    rows = lines(tmp_path / "metrics.jsonl")
    assert seen == rows
    to_wandb = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    runs, batches = zip(*(call.args for call in mlflow.log_batch.call_args_list), strict=True)
    to_mlflow = [{x.key: x.value for x in batch} | {"round": batch[0].step} for batch in batches]
    assert to_wandb == to_mlflow
    assert [(x["round"], x["train/loss"]) for x in to_wandb] == [
        (x["round"], x["loss"]) for x in rows
    ]
    assert len({call.kwargs["id"] for call in wandb.init.call_args_list}) == 1
    assert (set(runs), mlflow.create_run.call_count) == ({"the-id"}, 1)
    assert wandb.Settings.call_args.kwargs["console"] == "off"
    sent = repr([wandb.mock_calls, mlflow.mock_calls, seen])
    splits = (fl_jax.load_corpus(corpus, name) for name in ("train", "dev", "test"))
    assert not any(speaker in sent for split in splits for speaker in split.speakers)
    assert not (tmp_path / "tensorboard").exists()


def test_a_tracker_that_is_missing_or_fails_is_named_once(
    services, monkeypatch, corpus, tmp_path, caplog
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    services[1].log_batch.side_effect = ConnectionError("no route")
    settings = small(corpus, tmp_path, "trackers=[wandb,mlflow]")
    assert fl_jax.run("lamb_perlayer", settings, on_round=lambda row: 1 / 0)["rounds"] == 4
    failed = [text.split()[0] for text in caplog.messages if "the run goes on" in text]
    assert sorted(failed) == ["mlflow", "on_round", "wandb"]


def test_a_tracker_that_hangs_is_left_behind(services, monkeypatch, tmp_path, caplog):
    released = threading.Event()
    services[1].log_batch.side_effect = lambda *_, **__: released.wait()
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0)
    with trackers.Trackers(["mlflow"], RunFolder(tmp_path), 0, None) as tracked:
        tracked.log({"round": 1, "loss": 1.0}, {})
    released.set()
    assert "mlflow has not taken every round" in caplog.text


def track(folder):
    with trackers.Trackers(["wandb", "mlflow"], RunFolder(folder), 0, None):
        pass


@pytest.mark.parametrize(
    ("settings", "stop", "status"),
    [
        ([], False, "FINISHED"),
        ([], True, "KILLED"),
        (["server.learning_rate=1e39"], False, "FAILED"),
    ],
)
def test_each_is_told_how_the_run_ended(services, corpus, tmp_path, settings, stop, status):
    given = small(corpus, tmp_path, "trackers=[wandb,mlflow]", "rounds=1", *settings)
    with contextlib.suppress(KeyboardInterrupt, Diverged):
        fl_jax.run(
            "lamb_perlayer", given, on_round=lambda _: stop and signal.raise_signal(signal.SIGTERM)
        )
    services[1].set_terminated.assert_called_once_with("the-id", status)
    services[0].init.return_value.finish.assert_called_once_with(exit_code=status != "FINISHED")


def test_a_copy_gets_its_own_place_and_a_moved_or_restored_run_keeps_its(services, tmp_path):
    (run := tmp_path / "a run").mkdir()
    track(run)
    track(shutil.copytree(run, tmp_path / "copy"))
    track(moved := run.rename(tmp_path / "moved"))
    track(shutil.copytree(moved.rename(tmp_path / "backup"), moved))
    first, copy, *others = (call.kwargs["id"] for call in services[0].init.call_args_list)
    assert (copy != first, others, services[1].create_run.call_count) == (True, [first, first], 2)


def test_telemetry_is_off_unless_it_is_asked_for(services, tmp_path):
    track(tmp_path)
    assert {key: os.environ[key] for key in TELEMETRY} == TELEMETRY
    os.environ["WANDB_ERROR_REPORTING"] = "true"
    track(tmp_path)
    assert os.environ["WANDB_ERROR_REPORTING"] == "true"
