import errno
import pkgutil
import shutil
import signal
import subprocess
import sys
import types

import pytest
from numpy.testing import assert_array_equal

from fl_jax import UsageError, run
from fl_jax.cli.main import main
from fl_jax.config.files import load_config
from fl_jax.runs import checkpoints
from fl_jax.runs.folder import RunFolder
from fl_jax.training import rounds
from tests.small_runs import KNOWN_SEED, SIGNALLED, lines, small, weights, with_secret

pytestmark = pytest.mark.usefixtures("any_blt")

ORBAX_CHECKPOINTER = "orbax.checkpoint:CompositeCheckpointHandler"


def run_until(owner, name, nth, number, overrides):
    arguments = [owner, name, str(nth), str(int(number)), "run", "lamb_perlayer", *overrides]
    command = [sys.executable, "-c", SIGNALLED, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def assert_same_run(out, summary, finished):
    assert_array_equal(weights(out), weights(finished[0]))
    assert lines(out / "metrics.jsonl") == lines(finished[0] / "metrics.jsonl")
    assert (summary["privacy"], summary["test"]) == (finished[1]["privacy"], finished[1]["test"])


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy", ignore=shutil.ignore_patterns("export*"))


def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(finished, corpus, tmp_path):
    overrides = small(corpus, with_secret(tmp_path), "checkpoint.keep=1")
    moments = [
        ("fl_jax.runs.checkpoints", "_to_save", 3),  # As the first save begins.
        (ORBAX_CHECKPOINTER, "finalize", 3),  # In the second, when all is written.
    ]
    for moment, saved in zip(moments, ([], [2]), strict=True):
        assert run_until(*moment, signal.SIGKILL, overrides).returncode == -signal.SIGKILL
        assert checkpoints.saved_rounds(tmp_path / "checkpoints") == saved
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"round": 5, "lo')
    assert_same_run(tmp_path, run("lamb_perlayer", overrides), finished)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_first(finished, corpus, tmp_path, number, monkeypatch, capsys):
    def signalled(taken, *rest):
        if taken == 3:
            signal.raise_signal(number)
        return finish(taken, *rest)

    overrides, finish = small(corpus, with_secret(tmp_path)), rounds._finish
    monkeypatch.setattr(rounds, "_finish", signalled)
    status, printed = main(["run", "lamb_perlayer", *overrides]), capsys.readouterr()
    assert (status, printed.out) == (128 + number, "")
    assert printed.err.endswith("Saved round 3. The same command resumes.\n")
    assert checkpoints.saved_rounds(tmp_path / "checkpoints") == [2, 3]
    assert_same_run(tmp_path, run("lamb_perlayer", overrides), finished)


@pytest.mark.parametrize(
    ("during", "saved"), [("score_start", []), ("dev_scores", [2]), ("summarise", [2, 4])]
)
def test_a_warning_outside_a_round_loses_none(corpus, tmp_path, monkeypatch, during, saved):
    def warned(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return usual(*arguments)

    usual = pkgutil.resolve_name(f"fl_jax.training.run:{during}")
    monkeypatch.setattr(f"fl_jax.training.run.{during}", warned)
    assert main(["run", "lamb_perlayer", *small(corpus, tmp_path)]) == 128 + signal.SIGUSR1
    assert checkpoints.saved_rounds(tmp_path / "checkpoints") == saved
    assert not list(tmp_path.glob("*.lease"))


def test_the_clock_saves_too_and_may_change_on_resuming(copy, corpus, monkeypatch):
    def finish(number, *rest):
        clock.monotonic = lambda: 600 * (number - 4)  # Ten minutes a round.
        return usual(number, *rest)

    clock, usual = types.SimpleNamespace(monotonic=lambda: 0), rounds._finish
    monkeypatch.setattr("fl_jax.training.recorder.time", clock)
    monkeypatch.setattr(rounds, "_finish", finish)
    seldom = ["checkpoint.every=50", "checkpoint.keep=9", "checkpoint.minutes=25", "rounds=11"]
    run("lamb_perlayer", small(corpus, copy, *seldom))
    assert checkpoints.saved_rounds(copy / "checkpoints") == [2, 4, 7, 10, 11]


def test_more_rounds_extend_a_run(finished, corpus, tmp_path):
    run("lamb_perlayer", small(corpus, with_secret(tmp_path), "rounds=3"))
    assert_same_run(tmp_path, run(tmp_path / "config.yaml", ["rounds=4"]), finished)


def test_an_extension_keeps_the_schedule_that_the_run_started_with(corpus, tmp_path, caplog):
    cosine = small(
        corpus, tmp_path, "server.decay=cosine", "server.decay_start=0", "server.decay_factor=0"
    )
    run("lamb_perlayer", [*cosine, "rounds=2"])
    at_the_end_of_the_decay = weights(tmp_path)
    run("lamb_perlayer", [*cosine, "rounds=3"])
    assert "decayed to 0" in caplog.text
    assert load_config(tmp_path / "config.yaml").server.decay_period == 2
    assert_array_equal(weights(tmp_path), at_the_end_of_the_decay)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("clipping.bound=0.5", "clipping.bound was 0.01 and is now 0.5"),
        ("privacy.noise_multiplier=2", "privacy.noise_multiplier was"),
        ("seed=1", "seed was 0"),
        ("rounds=3", "has taken 4 rounds"),
        ("data=null", "another corpus"),
    ],
)
def test_another_experiment_is_refused_by_name(copy, corpus, change, message, make_corpus):
    if change == "data=null":
        change = f"data={make_corpus([('train', n, 'a', 0.5) for n in range(12)])}"
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match=message):
        run("lamb_perlayer", small(corpus, copy, change))
    assert {path: path.read_bytes() for path in before} == before


def test_two_runs_cannot_share_a_folder(copy, corpus):
    with RunFolder(copy).claimed(), pytest.raises(UsageError, match="Another run"):
        run("lamb_perlayer", small(corpus, copy))


@pytest.mark.parametrize("damage", ["cut short", "one byte", "missing"])
def test_a_damaged_newest_checkpoint_costs_no_earlier_one(finished, copy, corpus, damage):
    files = [path for path in (copy / "checkpoints/4/weights").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data[:100] if damage == "cut short" else data)
    if damage == "missing":
        shutil.rmtree(copy / "checkpoints/4/optimizer")
    assert_same_run(copy, run("lamb_perlayer", small(corpus, copy)), finished)
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["2", "4", "4.damaged"]


def test_a_full_disk_costs_no_earlier_checkpoint(finished, copy, corpus, monkeypatch):
    def full(handler, directory):
        if any(directory.glob("weights*")):  # Not the trial before the first round.
            raise OSError(errno.ENOSPC, "No space left on device")
        usual(handler, directory)

    usual = pkgutil.resolve_name(ORBAX_CHECKPOINTER).finalize
    monkeypatch.setattr(pkgutil.resolve_name(ORBAX_CHECKPOINTER), "finalize", full)
    with pytest.raises(UsageError, match="No space left"):
        run("lamb_perlayer", small(corpus, copy, "rounds=6", "checkpoint.keep=1"))
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["2", "4"]
    assert_array_equal(weights(copy), weights(finished[0]))


def test_a_deep_model_saved_on_four_devices_resumes_on_one(corpus, tmp_path):
    deep = ["model.blocks=5", "evaluation.every=9", "splits.dev=null", "rounds=2", KNOWN_SEED]
    deep += ["freeze=blocks.1.*", "privacy.noise=blt"]  # Two stacks, with buffers of noise.
    run("lamb_perlayer", small(corpus, tmp_path, *deep, "devices=4", "checkpoint.every=1"))
    unbroken = weights(tmp_path)
    _, (stored,) = checkpoints.read_newest(tmp_path / "checkpoints", "weights")
    assert stored["blocks.4.qkv.kernel"].shape == (16, 48)
    shutil.rmtree(tmp_path / "checkpoints/2")
    run("lamb_perlayer", small(corpus, tmp_path, *deep, "devices=1"))
    assert weights(tmp_path) == pytest.approx(unbroken, abs=1e-5)


def test_a_newer_format_is_refused(copy, corpus):
    (copy / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UsageError, match="format 99"):
        run("lamb_perlayer", small(corpus, copy))
