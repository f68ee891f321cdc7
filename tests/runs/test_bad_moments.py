"""A failure gets its own cause, and undoes no earlier work."""

import errno
import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.evaluation.against_start import refuse_if_worse
from fl_jax.federated.server import ServerState
from fl_jax.runs import checkpoints
from fl_jax.runs.export.folder import export
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.stored_run import TrainedRun
from fl_jax.signals import Interrupted, stop_signals
from tests.small_runs import small


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy", ignore=shutil.ignore_patterns("export*"))


def state_of(values):
    return ServerState(**dict.fromkeys(ServerState._fields) | {"params": {"w": values}})


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_a_place_that_cannot_give_a_checkpoint_back_costs_no_round(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_read", failing(ValueError("lost on the way")))
    seen = []
    with pytest.raises(fl_jax.UsageError, match=r"Cannot keep a checkpoint.*lost on the way"):
        fl_jax.run("lamb_perlayer", small(corpus, tmp_path), on_round=seen.append)
    assert (seen, list((tmp_path / "checkpoints").iterdir())) == ([], [])


def test_a_failed_save_has_the_systems_cause_and_no_traceback(tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with checkpoints.CheckpointWriter(tmp_path, 1, 0) as writer:
        writer.save(1, state_of(np.ones(2)), {})
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            writer.save(2, state_of(np.random.default_rng(0).random(2**19)), {})
            with pytest.raises(fl_jax.UsageError, match=f"{tmp_path}: File too large. Put that"):
                writer.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ([x.name for x in tmp_path.iterdir()], "Traceback" in caplog.text) == (["1"], False)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EMFILE, "Too many open files"),
        ValueError(f"RESOURCE_EXHAUSTED: Failed to open [os_error_code='{errno.EMFILE}']"),
    ],
)
def test_a_checkpoint_that_the_system_withholds_is_not_damaged(copy, corpus, monkeypatch, error):
    monkeypatch.setattr(checkpoints, "_read", failing(error))
    with pytest.raises(fl_jax.UsageError, match="checkpoints/4: Too many open files"):
        fl_jax.run("lamb_perlayer", small(corpus, copy))
    assert checkpoints.saved_rounds(copy / "checkpoints") == [2, 4]


def test_a_reader_follows_a_checkpoint_that_is_replaced_under_it(tmp_path, monkeypatch, caplog):
    def read_too_late(path):
        if path.parent.name == "1":
            writer.save(2, state_of(np.full(3, 2.0)), {})
            writer.wait()
        return read(path)

    with checkpoints.CheckpointWriter(tmp_path, 1, 0) as writer:
        writer.save(1, state_of(np.ones(3)), {})
        writer.wait()
        read = checkpoints._read
        monkeypatch.setattr(checkpoints, "_read", read_too_late)
        number, (found,) = checkpoints.read_newest(tmp_path, "weights")
    assert (number, found["w"].tolist(), "damaged" in caplog.text) == (2, [2, 2, 2], False)


def test_memories_need_no_cache_and_outlive_their_checkpoint(corpus, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))
    out = tmp_path / "run"
    settings = small(corpus, out, "local=['*norm*']", "checkpoint.keep=1")
    fl_jax.run("lamb_perlayer", [*settings, "rounds=1"])
    early, late = TrainedRun(out), TrainedRun(out)
    expected = early.personal_models(early.lineage.speakers)
    fl_jax.run("lamb_perlayer", [*settings, "rounds=2"])
    found = late.personal_models(late.lineage.speakers)
    assert checkpoints.saved_rounds(out / "checkpoints") == [2]
    assert found.keys() == expected.keys() != set()
    for speaker, model in found.items():
        np.testing.assert_equal(model().weights, expected[speaker]().weights)
    with pytest.raises(fl_jax.UsageError, match=r"the cache .*Not a directory.*XDG_CACHE_HOME"):
        fl_jax.run("lamb_perlayer", [f"out={tmp_path / 'synthetic'}"])


def test_a_signal_during_the_last_save_is_obeyed(copy, corpus, monkeypatch, capsys):
    def wait(writer):
        if writer._pending:
            signal.raise_signal(signal.SIGTERM)
        usual(writer)

    usual = checkpoints.CheckpointWriter.wait
    monkeypatch.setattr(checkpoints.CheckpointWriter, "wait", wait)
    assert main(["run", "lamb_perlayer", *small(corpus, copy, "rounds=5")]) == 143
    assert "Saved round 5" in capsys.readouterr().err
    assert checkpoints.saved_rounds(copy / "checkpoints") == [4, 5]


@pytest.mark.parametrize("then", [list, failing(ValueError("a failed save"))])
def test_a_signal_that_nobody_looked_at_is_obeyed(then):
    def block():
        with stop_signals(deferred=True):
            signal.raise_signal(signal.SIGTERM)
            then()

    with pytest.raises(Interrupted) as stopped:
        block()
    assert stopped.value.signal_number == signal.SIGTERM


def test_only_an_export_that_appears_marks_its_round(copy, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(fl_jax.UsageError, match=r"Cannot write .*file/model"):
        export(copy, tmp_path / "file" / "model", refuse_if_worse)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", failing(OSError(errno.EBUSY, "Busy")))
        with pytest.raises(fl_jax.UsageError, match="Busy"):
            export(copy, tmp_path / "model", refuse_if_worse)
    assert RunFolder(copy).last_exported_round() == 0
    with RunFolder(copy).exporting(2):
        assert RunFolder(copy).last_exported_round() == 2  # As a kill would leave it.
    export(copy, tmp_path / "model", refuse_if_worse)
    assert sorted(path.name for path in (copy / "exported").iterdir()) == ["2", "4"]


def test_a_damaged_export_is_refused_until_its_record_is_gone(copy, corpus, tmp_path, caplog):
    export(copy, model := tmp_path / "model", refuse_if_worse)
    clip, file = np.zeros(8000), model / "model.safetensors"
    before = fl_jax.load_model(model).logits(clip)
    file.write_bytes(file.read_bytes()[:-1000] + bytes(1000))
    for use in (fl_jax.load_model, lambda x: fl_jax.evaluate(x, corpus)):
        with pytest.raises(fl_jax.UsageError, match="damaged or changed"):
            use(model)
    fl_jax.run(
        "lamb_perlayer",
        small(
            corpus,
            tmp_path / "next",
            f"init_from={model}",
            "rounds=1",
            "privacy.epsilon=null",
            "privacy.noise_multiplier=1",
        ),
    )
    assert "damaged or changed" in caplog.text
    assert json.loads((tmp_path / "next/summary.json").read_text())["privacy"]["epsilon"] is None
    (model / "privacy.json").unlink()
    assert fl_jax.load_model(model).logits(clip).shape == before.shape


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        (["rounds=10000001"], "10,000,000"),
        (["privacy.noise_multiplier=1e-9"], "1e-06"),
    ],
)
def test_a_limit_is_a_refusal(corpus, tmp_path, capsys, settings, limit):
    assert main(["run", "lamb_perlayer", *small(corpus, tmp_path, *settings)]) == 2
    assert limit in capsys.readouterr().err
