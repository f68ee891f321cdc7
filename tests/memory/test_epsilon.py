"""ε holds for clients with a memory, or the pair is refused."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from scipy.stats import norm

import fl_jax
from fl_jax.federated.auditing.canaries import own_round
from tests.federated import problem

CLIP, NOISE = fl_jax.GlobalClip(0.1), fl_jax.GaussianNoise(1.0)


@pytest.mark.parametrize("if_drawn_before", [-1, 0, 1])
@pytest.mark.parametrize("if_not", [-1, 0, 1])
def test_no_use_of_a_memory_beats_the_epsilon_of_sampling(if_drawn_before, if_not):
    """Two rounds, by numerical integration. What is sent in the second shows the first's coin."""
    rate, delta, step = 0.2, 1e-3, 0.02
    epsilon = fl_jax.PrivacyPlan(10, 2, CLIP, NOISE).guarantee(rounds=2, delta=delta).epsilon
    y = np.arange(-8, 9, step)

    def second(sent):
        return (1 - rate) * norm.pdf(y) + rate * norm.pdf(y - sent)

    present = rate * np.outer(norm.pdf(y - 1), second(if_drawn_before))
    present += (1 - rate) * np.outer(norm.pdf(y), second(if_not))
    silent = np.outer(norm.pdf(y), norm.pdf(y))
    for p, q in ((present, silent), (silent, present)):
        assert np.maximum(p - np.exp(epsilon) * q, 0).sum() * step**2 <= 1.001 * delta


@pytest.mark.parametrize("method", [{"local": ["bias"]}, {"aggregator": fl_jax.TopK(0.1)}])
@pytest.mark.parametrize(
    ("noise", "drawn"),
    [(NOISE, {"sampling": "fixed"}), (fl_jax.BandedNoise(1.0, [1, 0.5]), {"separation": 2})],
)
def test_a_pair_without_a_proof_is_refused_with_or_without_a_plan(method, noise, drawn):
    plan, unset = fl_jax.PrivacyPlan(20, 4, CLIP, noise, **drawn), {"cohort_size": None}
    with pytest.raises(ValueError, match="sampling=separated"):
        problem.build(plan=plan, secret=None, **unset, **method).init(problem.make_params())
    algorithm = problem.build(cohort_size=4, clipping=CLIP, noise=noise, **method)
    clients = [(np.ones((2, 3), "f"), np.ones(2, "f"))] * 20
    data = fl_jax.ClientData(clients, plan.sampler(), batch_size=2, steps=1)
    with pytest.raises(ValueError, match="sampling=separated"):
        algorithm.round(algorithm.init(problem.make_params()), data.cohort(0), problem.KEY)


def test_scaffold_is_refused_under_noise():
    with pytest.raises(ValueError, match=r"second sum.*TopK"):
        problem.build(clipping=CLIP, noise=NOISE, correction=fl_jax.Scaffold(), population=9)


@dataclasses.dataclass(frozen=True)
class Hoarder(fl_jax.TopK):
    """Sends nothing at first, and later a hundred times all that it has seen."""

    def encode(self, update, state, key, seen):
        return optax.tree.scale(100, seen), optax.tree.add(seen, update)


def test_the_contract_holds_whatever_is_remembered():
    clauses = fl_jax.check_mechanism(fl_jax.PrivacyPlan(100, 10, CLIP, NOISE), Hoarder())
    assert clauses["memory"].figure == 0
    assert clauses["bound"].figure > 0.5


def test_the_contract_finds_memories_that_go_to_the_wrong_client(monkeypatch):
    read = fl_jax.ClientStore.read

    def of_the_first(store, ids, wanted=True):
        return read(store, ids if ids.ndim == 1 else ids * 0, wanted)

    monkeypatch.setattr(fl_jax.ClientStore, "read", of_the_first)
    with pytest.raises(AssertionError, match=r"bound.*memory"):
        fl_jax.check_mechanism(fl_jax.PrivacyPlan(100, 10, CLIP, NOISE), Hoarder())


def test_a_memory_that_calls_the_host_is_refused():
    class Telling(fl_jax.TopK):
        def encode(self, update, state, key, memory):
            jax.debug.print("{}", memory)
            return update, memory

    with pytest.raises(ValueError, match="host"):
        problem.build(aggregator=Telling()).init(problem.make_params())


@pytest.mark.parametrize(("share_of_noise", "is_refuted"), [(1, False), (0.05, True)])
def test_the_audit_sees_what_a_memory_sends_later(share_of_noise, is_refuted):
    claim = fl_jax.PrivacyPlan(200, 200, CLIP, fl_jax.GaussianNoise(3.0))
    plan = dataclasses.replace(claim, noise=fl_jax.GaussianNoise(3.0 * share_of_noise))
    found = fl_jax.audit(
        own_round(plan, aggregator=Hoarder()),
        bound=0.1,
        claimed_epsilon=claim.guarantee(rounds=2, delta=1e-5).epsilon,
        delta=1e-5,
        canaries=200,
        rounds=2,
    )
    assert found.refuted == is_refuted
