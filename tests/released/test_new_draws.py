"""cef3a01 drew other minibatches, so a round that it took cannot be taken again with its noise."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from dp_accounting.pld import privacy_loss_distribution

import fl_jax
from fl_jax.runs.folder import RunFolder
from fl_jax.sources.stored_run import StoredRun
from fl_jax.training.experiment import Experiment
from fl_jax.training.run_settings import continued, load_experiment
from fl_jax.upgrade.run_folder import ledger_to_go_on
from tests.federated.problem import build

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "cef3a01" / "expected.json").read_text())
# What cef3a01's code draws for the run `killed`, in the three rounds after its checkpoint.
COHORTS_THEN = [[0, 3, 6, 11], [0, 2, 3, 11, 12], [3]]
# And as the noise of the last test.
NOISE_THEN = [-0.56, 0.816, -1.102, -0.906]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored") / "cef3a01")


def assert_spent(summary, rounds):
    one = privacy_loss_distribution.from_gaussian_mechanism(
        1.5, sampling_prob=3 / summary["population"]
    )
    epsilon = one.self_compose(rounds).get_epsilon_for_delta(0.001)
    assert summary["privacy"]["epsilon"] == pytest.approx(epsilon, rel=2e-3)
    assert (summary["rounds"], summary["privacy"]["rounds_counted"]) == (9, rounds)


@pytest.mark.parametrize(("run", "lost"), [("killed", 2), ("killed_after_saving", 0)])
def test_a_run_goes_on_and_counts_what_it_logged_past_its_checkpoint(run, lost):
    assert StoredRun(run).privacy()["epsilon"] == pytest.approx(EXPECTED[run]["epsilon"])
    assert_spent(fl_jax.run(f"{run}/config.yaml"), 9 + lost)


def test_the_rounds_that_come_again_have_another_secret():
    folder = RunFolder("killed")
    sampler = Experiment(continued(folder, load_experiment(folder.config)), folder)._sampler
    assert [sampler.draw(number).tolist() for number in range(3, 6)] != COHORTS_THEN


def test_a_later_kill_costs_nothing():
    def kill_in_round_five(line):
        if line["round"] == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fl_jax.run("killed/config.yaml", on_round=kill_in_round_five)
    assert_spent(fl_jax.run("killed/config.yaml"), 11)


def test_going_back_behind_the_upgrade_counts_or_is_refused():
    upgraded = ledger_to_go_on(StoredRun("killed_after_saving").ledger, resumed=3, rounds=9)
    assert (upgraded.rounds_counted, upgraded.repeated_rounds) == (3, ())
    assert ledger_to_go_on(upgraded, resumed=1, rounds=9).repeated_rounds == (2,)
    with pytest.raises(fl_jax.UsageError, match="checkpoints/3"):
        ledger_to_go_on(dataclasses.replace(upgraded, rounds=4), resumed=1, rounds=9)


def test_a_target_that_the_lost_rounds_would_pass_names_the_way_round():
    ledger = StoredRun("killed").ledger
    tight = dataclasses.replace(ledger, target=1.001 * ledger.guarantee(9)["epsilon"])
    with pytest.raises(fl_jax.UsageError, match=r"(?s)2 rounds past.*Ctrl-C after round 5"):
        ledger_to_go_on(tight, resumed=3, rounds=9)


def test_from_python_a_secret_does_not_repeat_that_releases_noise():
    algorithm = build(
        lambda weights, batch, key: 0 * weights.sum(),
        server_optimizer=optax.sgd(1.0),
        cohort_size=1,
        clipping=fl_jax.GlobalClip(1.0),
        noise=fl_jax.GaussianNoise(1.0),
        secret=bytes(32),
    )
    cohort = fl_jax.Cohort(np.ones((1, 1), "f"), np.ones((1, 1), bool))
    state, _ = algorithm.round(algorithm.init(np.zeros(4, "f")), cohort, jax.random.key(0))
    assert np.abs(state.params - np.array(NOISE_THEN)).max() > 0.1
