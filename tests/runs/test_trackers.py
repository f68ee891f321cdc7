"""Against the real Weights & Biases, offline, and the real MLflow, with a database in a file."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import struct
import sys
import threading

import pytest

import fl_jax
from fl_jax.errors import Diverged
from fl_jax.runs.folder import RunFolder
from fl_jax.training import trackers
from tests.small_runs import lines, small

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("wandb", "mlflow"))),
    reason="`make oracles` installs wandb and MLflow",
)

TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    settings = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "WANDB_MODE": "offline",
        **{f"WANDB_{kind}_DIR": str(folder / kind) for kind in ("CACHE", "CONFIG", "DATA")},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (settings | TELEMETRY).items():
            patch.setenv(name, value)
        patch.chdir(folder)
        yield folder / "mlflow.db"
        importlib.import_module("wandb").teardown()


@pytest.fixture
def mlflow(database, monkeypatch, request):
    """A client. Each test has an experiment of its own."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    return importlib.import_module("mlflow").MlflowClient()


def runs_of(mlflow):
    experiment = mlflow.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    return mlflow.search_runs([experiment.experiment_id])


def to_upload(out, kind):
    """The records of that kind that `wandb sync` would send. Its files are LevelDB logs."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for path in sorted(out.rglob("offline-run-*/*.wandb")):
        data, place, pending = path.read_bytes(), 7, b""
        while place + 7 <= len(data):
            _, length, part = struct.unpack_from("<IHB", data, place)
            pending, place = pending + data[place + 7 : place + 7 + length], place + 7 + length
            if (room := -place % 2**15) < 7:  # No header lies across two blocks.
                place += room
            if part in (1, 4):  # A whole record, or the end of one.
                found.append(Record.FromString(pending))
                pending = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def test_each_gets_every_round_and_no_name_and_a_resumed_run_keeps_its_place(
    mlflow, database, corpus, tmp_path
):
    seen = []

    def on_round(row):
        seen.append(row)
        print("on the terminal")

    for rounds in (2, 4):
        settings = small(corpus, tmp_path, f"rounds={rounds}", "trackers=WandB,mlflow")
        fl_jax.run("lamb_perlayer", settings, on_round=on_round)
    rows = lines(tmp_path / "metrics.jsonl")
    assert seen == rows
    to_wandb = [
        {
            name: json.loads(x.value_json)
            for x in row.item
            if (name := x.key or x.nested_key[0])[0] != "_"
        }
        for row in to_upload(tmp_path, "history")
    ]
    (run,) = runs_of(mlflow)
    to_mlflow = [{"round": row["round"]} for row in rows]
    for key in run.data.metrics:
        for metric in mlflow.get_metric_history(run.info.run_id, key):
            to_mlflow[metric.step - 1][key] = metric.value
    assert to_wandb == to_mlflow
    assert [(x["round"], x["train/loss"]) for x in to_wandb] == [
        (x["round"], x["loss"]) for x in rows
    ]
    assert len({(x.run_id, x.host) for x in to_upload(tmp_path, "run")}) == 1
    assert to_upload(tmp_path, "run")[0].host == "fl-jax"
    files = [database, *tmp_path.rglob("offline-run-*/*.wandb")]
    sent = b"".join(path.read_bytes() for path in files) + repr(seen).encode()
    splits = (fl_jax.load_corpus(corpus, name) for name in ("train", "dev", "test"))
    assert not any(speaker.encode() in sent for split in splits for speaker in split.speakers)
    assert b"on the terminal" not in sent
    assert not (tmp_path / "tensorboard").exists()


def test_a_tracker_that_is_missing_or_fails_is_named_once(
    mlflow, monkeypatch, corpus, tmp_path, caplog
):
    settings = small(corpus, tmp_path, "trackers=[wandb,mlflow]")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        fl_jax.run("lamb_perlayer", [*settings, "rounds=1"])
        mlflow.delete_run(runs_of(mlflow)[0].info.run_id)  # It will refuse each later round.
        caplog.clear()
        assert fl_jax.run("lamb_perlayer", settings, on_round=lambda row: 1 / 0)["rounds"] == 4
    failed = [text.split()[0] for text in caplog.messages if "the run goes on" in text]
    assert sorted(failed) == ["mlflow", "on_round", "wandb"]


def test_a_tracker_that_hangs_is_left_behind(mlflow, monkeypatch, tmp_path, caplog):
    released = threading.Event()
    monkeypatch.setattr(type(mlflow), "log_batch", lambda *_: released.wait())
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0)
    with trackers.Trackers(["mlflow"], RunFolder(tmp_path), 0, None) as tracked:
        tracked.log({"round": 1, "loss": 1.0}, {})
    released.set()
    tracked._threads["mlflow"].join()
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
def test_each_is_told_how_the_run_ended(mlflow, corpus, tmp_path, settings, stop, status):
    given = small(corpus, tmp_path, "trackers=[wandb,mlflow]", "rounds=1", *settings)
    with contextlib.suppress(KeyboardInterrupt, Diverged):
        fl_jax.run(
            "lamb_perlayer", given, on_round=lambda _: stop and signal.raise_signal(signal.SIGTERM)
        )
    assert [run.info.status for run in runs_of(mlflow)] == [status]
    assert [x.exit_code for x in to_upload(tmp_path, "exit")] == [status != "FINISHED"]


def test_a_copy_gets_its_own_place_and_a_moved_or_restored_run_keeps_its(mlflow, tmp_path):
    def place(folder):
        for earlier in list(folder.rglob("wandb")):
            shutil.rmtree(earlier)
        track(folder)
        return to_upload(folder, "run")[0].run_id

    def copied(folder, to):
        return shutil.copytree(folder, to, symlinks=True)

    (run := tmp_path / "a run").mkdir()
    first, copy = place(run), place(copied(run, tmp_path / "copy"))
    others = [place(moved := run.rename(tmp_path / "moved"))]
    others.append(place(copied(moved.rename(tmp_path / "backup"), moved)))
    assert (copy != first, others, len(runs_of(mlflow))) == (True, [first, first], 2)


def test_telemetry_is_off_unless_it_is_asked_for(database, monkeypatch, tmp_path):
    for name in ("wandb", "mlflow"):  # It is settled before they are imported. Here none may run.
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(os, "environ", {k: x for k, x in os.environ.items() if k not in TELEMETRY})
    track(tmp_path)
    assert {key: os.environ[key] for key in TELEMETRY} == TELEMETRY
    os.environ["WANDB_ERROR_REPORTING"] = "true"
    track(tmp_path)
    assert os.environ["WANDB_ERROR_REPORTING"] == "true"
