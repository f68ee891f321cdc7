import itertools

import jax
import numpy as np
import pytest

import fl_jax
from examples.own_aggregator import Quantiser
from fl_jax.federated.auditing import contract
from fl_jax.privacy.clipping import Enforced
from fl_jax.privacy.private_sum import PrivateSum

GLOBAL, PER_LAYER = fl_jax.GlobalClip(0.1), fl_jax.PerLayerClip(0.1, "dim")
INDEPENDENT, BLT = fl_jax.GaussianNoise(1.0), fl_jax.BLTNoise(1.0, [0.99, 0.6], [0.1, 0.4])


def plan(clipping=GLOBAL, noise=INDEPENDENT, **options):
    return fl_jax.PrivacyPlan(1000, 50, clipping, noise, **options)


@pytest.mark.parametrize(
    ("mechanism", "aggregator"),
    [
        (plan(drop_out=0.1), Quantiser()),
        (plan(fl_jax.AdaptiveClip(PER_LAYER), BLT, sampling="separated"), None),
        (plan(PER_LAYER, fl_jax.BandedNoise(1.0, [1, 0.5, 0.4]), separation=3), None),
    ],
)
def test_each_shipped_mechanism_keeps_the_contract(mechanism, aggregator):
    found = fl_jax.check_mechanism(mechanism, aggregator)
    assert len(found) == 7
    assert found["bound"].figure == pytest.approx(1, abs=0.05), "the trial must reach the bound"


class Drifting(Quantiser):
    """Keeps a count outside its state, which then follows how often it was traced."""

    calls = itertools.count(1)

    def encode(self, update, step, key):
        factor = 1 / next(self.calls) ** 0.3
        return jax.tree.map(lambda x: x * factor, update)


def test_state_that_is_kept_outside_the_round_breaks_it():
    with pytest.raises(AssertionError, match=r"invariance is .*resume is"):
        fl_jax.check_mechanism(plan(), Drifting())


def test_an_encoding_that_escapes_the_bound_breaks_it(monkeypatch):
    def unbounded(self, update, encoded, bound):
        return Enforced(encoded, np.True_, np.float32(1), np.False_, np.False_)

    monkeypatch.setattr(PrivateSum, "hold_within_bound", unbounded)
    assert not contract.Trial(plan(), Quantiser(first_step=1.0)).bound().holds


class Signs(Quantiser):
    def encode(self, update, step, key):
        return jax.tree.map(jax.numpy.sign, update)


def test_an_encoding_that_loses_the_updates_scale_breaks_it():
    assert not contract.Trial(plan(), Signs()).scale().holds


def test_noise_that_layers_share_breaks_it(monkeypatch):
    def add_to(self, total, bound, key):
        return jax.tree.map(lambda x: x + bound * jax.random.normal(key, x.shape), total)

    monkeypatch.setattr(fl_jax.GaussianNoise, "add_to", add_to)
    assert not contract.Trial(plan()).covariance(rounds=4).holds
