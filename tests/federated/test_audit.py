import json

import jax
import numpy as np
import optax
import pytest

import fl_jax
from fl_jax.cli.main import main
from fl_jax.federated.auditing.canaries import own_round
from fl_jax.federated.auditing.lower_bound import epsilon_lower_bound
from fl_jax.privacy import private_sum
from fl_jax.privacy.clipping import Enforced
from tests.federated.problem import mesh_of

BOUND, CLAIM = 0.01, 1.9931  # The exact ε of one Gaussian at z = 2 and δ = 1e-5.
INTACT = (np.True_, np.float32(1), np.False_, np.False_)
RULES = [fl_jax.GlobalClip(BOUND), fl_jax.PerLayerClip(BOUND)]


def audited(rule, devices):
    algorithm = own_round(
        fl_jax.PrivacyPlan(1, 1, rule, fl_jax.GaussianNoise(2.0)), mesh_of(devices)
    )
    return fl_jax.audit(algorithm, bound=BOUND, claimed_epsilon=CLAIM, delta=1e-5)


@pytest.mark.parametrize(
    ("canaries", "delta", "published"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)]
)
def test_the_bound_for_75_right_of_100_is_the_published_one(canaries, delta, published):
    found = epsilon_lower_bound(
        canaries=canaries, guesses=100, right=75, delta=delta, confidence=0.95
    )
    assert found == pytest.approx(published, abs=0.001)


@pytest.mark.parametrize("right", [0, 50, 58])
def test_guesses_no_better_than_chance_show_nothing(right):
    assert (
        epsilon_lower_bound(canaries=100, guesses=100, right=right, delta=0, confidence=0.95) == 0
    )


@pytest.mark.parametrize(("rule", "devices"), [(RULES[0], 1), (RULES[1], 4)], ids=str)
def test_the_real_round_leaks_no_more_than_it_claims(rule, devices):
    found = audited(rule, devices)
    assert 0.2 < found.lower_bound < CLAIM < found.largest_bound


def no_clipping(monkeypatch):
    monkeypatch.setattr(private_sum, "enforce", lambda update, *_: Enforced(update, *INTACT))


def a_tenth_of_the_noise(monkeypatch):
    add = fl_jax.GaussianNoise.add_to
    monkeypatch.setattr(fl_jax.GaussianNoise, "add_to", lambda s, x, c, key: add(s, x, c / 10, key))


def each_layer_gets_the_whole_bound(monkeypatch):
    def enforce(update, encoded, bound):
        return Enforced(jax.tree.map(fl_jax.GlobalClip(BOUND), update), *INTACT)

    monkeypatch.setattr(private_sum, "enforce", enforce)


@pytest.mark.parametrize(
    ("plant", "rule", "devices"),
    [
        (no_clipping, RULES[0], 1),
        (a_tenth_of_the_noise, RULES[1], 4),
        (each_layer_gets_the_whole_bound, RULES[1], 4),
    ],
)
def test_a_planted_fault_refutes_the_claim(plant, rule, devices, monkeypatch):
    plant(monkeypatch)
    assert audited(rule, devices).refuted


def test_a_users_own_algorithm_can_be_audited():
    class NoPrivacy:
        def __init__(self, loss):
            self.loss = loss

        def init(self, params):
            return fl_jax.ServerState(params, None, 0)

        def round(self, state, cohort, key):
            losses = jax.vmap(self.loss, (None, 0, None))
            total = lambda p: losses(p, cohort.batches[:, 0], key) @ cohort.step_mask[:, 0]  # noqa: E731
            return state._replace(params=optax.tree.scale(-1, jax.grad(total)(state.params))), None

    found = fl_jax.audit(NoPrivacy, bound=1, claimed_epsilon=1, delta=1e-5, canaries=200)
    assert (found.right, found.lower_bound) == (found.guesses, found.largest_bound)


def test_the_command_reports_all_three_figures(capsys):
    assert main(["audit", "--json", "--canaries", "200", "--clipping", "global"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["claimed_epsilon"] == pytest.approx(CLAIM, abs=1e-4)
    assert found["lower_bound"] < found["claimed_epsilon"] < found["largest_bound"]


def over_rounds(capsys, *flags):
    small = ("--canaries", "320", "--rounds", "16", "--devices", "1", "--clipping", "global")
    status = main(["audit", "--json", *small, *flags])
    found = json.loads(capsys.readouterr().out)
    assert status == found["refuted"]
    faults = {name for name, check in found["checks"].items() if not check["holds"]}
    return faults | ({"canaries"} if found["lower_bound"] > found["claimed_epsilon"] else set())


@pytest.mark.parametrize(
    "flags",
    [
        "--noise blt --separation 16",
        "--noise banded --cohort-size 30",
        "--separation 4 --clipping adaptive",
    ],
)
def test_each_mechanism_passes_over_many_rounds(flags, capsys):
    assert over_rounds(capsys, *flags.split()) == set()


def buffers_are_emptied(monkeypatch):
    add = fl_jax.BLTNoise.add_to

    def add_to(self, total, bound, key, buffers):
        return add(self, total, bound, key, optax.tree.zeros_like(buffers))

    monkeypatch.setattr(fl_jax.BLTNoise, "add_to", add_to)


def the_noise_begins_again(monkeypatch):
    add = fl_jax.BLTNoise.add_to

    def add_to(self, total, bound, key, buffers):
        return add(self, total, bound, jax.random.key(0), optax.tree.zeros_like(buffers))

    monkeypatch.setattr(fl_jax.BLTNoise, "add_to", add_to)


def everyone_takes_every_round(monkeypatch):
    monkeypatch.setattr(fl_jax.CohortSampler, "draw", lambda self, _: np.arange(self.population))


@pytest.mark.parametrize(
    ("plant", "faults"),
    [
        # Independent noise of the same z is no less private, so no canary can show this one.
        (buffers_are_emptied, {"covariance"}),
        (the_noise_begins_again, {"covariance", "canaries"}),
        (everyone_takes_every_round, {"separation", "canaries"}),
    ],
)
def test_a_planted_fault_in_blt_is_found(plant, faults, monkeypatch, capsys):
    plant(monkeypatch)
    assert over_rounds(capsys, "--noise", "blt", "--separation", "16") == faults
