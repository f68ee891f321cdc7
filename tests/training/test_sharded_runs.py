"""Runs in which several devices hold one copy of the model."""

import json
import signal
import subprocess
import sys

import jax
import pytest
from numpy.testing import assert_allclose

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.files import load_config
from fl_jax.config.parts.feeding import devices_per_client
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.folder import RunFolder
from fl_jax.training.experiment import Experiment
from tests.accelerator import packed_rows
from tests.data.waves import steps_of
from tests.small_runs import KNOWN_SEED, SIGNALLED, WAITING_FOR_SAVES, small, weights

# Two stacks of blocks, of which one is frozen, with buffers of noise.
DEEP = [KNOWN_SEED, "model.blocks=5", "freeze=blocks.0.*", "privacy.noise=blt", "splits.dev=null"]
DEEP += ["partition.most_utterances=2"]


def on(devices, together):
    return [f"devices={devices}", f"speed.devices_per_client={together}"]


def test_a_killed_run_goes_on_with_another_mesh_and_its_export_needs_one_device(
    corpus, tmp_path, any_blt, monkeypatch
):
    alone, out = tmp_path / "alone", tmp_path / "sharded"
    expected = fl_jax.run("lamb_perlayer", small(corpus, alone, *DEEP, *on(1, 1)))
    # The other process takes the noise's design from this round, and need not search for one.
    fl_jax.run("lamb_perlayer", small(corpus, out, *DEEP, *on(1, 1), "rounds=1"))
    when = ["fl_jax.training.rounds", "_finish", "3", str(int(signal.SIGKILL))]
    command = ["run", "lamb_perlayer", *small(corpus, out, *DEEP, *on(4, 2))]
    program = WAITING_FOR_SAVES + SIGNALLED
    killed = subprocess.run([sys.executable, "-c", program, *when, *command], check=False)
    assert (killed.returncode, saved_rounds(out / "checkpoints")[-1]) == (-signal.SIGKILL, 2)

    found = fl_jax.run(
        "lamb_perlayer", small(corpus, out, *DEEP, *on(4, 4), "speed.features=device")
    )
    assert_allclose(weights(out), weights(alone), atol=1e-3)
    assert found["test"]["cer"] == pytest.approx(expected["test"]["cer"], abs=2)

    assert main(["export", str(out), "--out", str(tmp_path / "export")]) == 0
    start = [f"init_from={tmp_path / 'export'}", "server.learning_rate=0", "rounds=1"]
    fl_jax.run("lamb_perlayer", small(corpus, tmp_path / "next", *DEEP, *on(1, 1), *start))
    assert_allclose(weights(tmp_path / "next"), weights(out))


def test_the_state_is_sharded_and_every_batch_divides_among_a_clients_devices(
    make_corpus, tmp_path, any_blt
):
    lengths = {"ann": [0.5, 0.7, 1], "bob": [3, 7, 12, 4, 9], "cat": [20]}
    rows = [("train", name, "yes", x) for name, own in lengths.items() for x in own]
    data = make_corpus([*rows, ("test", "tom", "no", 1)])
    for batch in (["client.batch_size=3"], ["client.batch_size=20", "client.unit=seconds"]):
        given = small(data, tmp_path, *DEEP, *on(4, 4), "cohort_size=3", "speed.shapes=11", *batch)
        with packed_rows():
            setup = Experiment.of(load_config("lamb_perlayer", given), RunFolder(tmp_path / "run"))
            waves = list(setup.feed.waves(0, WaveCounts()))
        assert {len(x.frames) % 4 for wave in waves for *_, x in steps_of(wave)} == {0}
    for leaf in (x for x in jax.tree.leaves(setup.states.initial()) if x.ndim > 1):
        assert leaf.addressable_shards[0].data.size == leaf.size // 4


@pytest.mark.parametrize(
    ("name", "devices", "expected"),
    [
        ("paper/librispeech_scratch", 1, 1),
        ("paper/librispeech_scratch", 8, 4),  # Eight clients of unlike lengths
        ("paper/librispeech_central", 8, 1),
        ("paper/librispeech_central", 32, 4),
        ("paper/dp_dim", 64, 1),
        ("lamb_perlayer", 1024, 1),  # Its batches are too small to divide.
    ],
)
def test_by_default_only_a_cohort_that_is_too_small_shares_devices(name, devices, expected):
    config = load_config(name, ["data=x", "init_from=null"])
    assert devices_per_client(config, devices, min(devices, 8)) == expected


def test_a_dry_run_knows_the_axis_and_a_number_that_does_not_divide_is_refused(
    corpus, tmp_path, capsys
):
    command = ["run", "lamb_perlayer", *small(corpus, tmp_path / "run", "sampling=fixed")]
    assert main([*command, *on(2, 2), "--dry-run", "--json", "--devices-planned", "12"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["devices_per_client"], found["device_busy"]) == (2, pytest.approx(1))
    assert main([*command, *on(4, 3)]) == 2
    assert "must divide the 4 devices" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
