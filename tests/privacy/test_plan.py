"""The sampler, the round and ε agree because one value gives all three."""

import dataclasses

import dp_accounting
import jax
import numpy as np
import optax
import pytest

import fl_jax

PLAN = fl_jax.PrivacyPlan(200, 20, fl_jax.GlobalClip(0.5), fl_jax.GaussianNoise(1.5))
CLIENTS = [np.ones(1, "float32")] * 200
ZEROS = np.zeros(20_000, "float32")


def pull(weights, batch, key):
    """Moves the first weight far past any bound."""
    return 1e3 * weights[0] * batch[0]


def build(**options):
    sgd = optax.sgd(1.0)
    return fl_jax.federated_averaging(pull, client_optimizer=sgd, server_optimizer=sgd, **options)


def data_of(sampler):
    return fl_jax.ClientData(CLIENTS, sampler, batch_size=1, steps=1)


def ones(clients):
    return fl_jax.Cohort(np.ones((clients, 1, 1), "float32"), np.ones((clients, 1), bool))


def test_the_guarantee_is_that_of_the_rounds_as_measured():
    algorithm, data, drawn = build(plan=PLAN), data_of(PLAN.sampler(seed=1)), []
    state = algorithm.init(ZEROS)
    for t in range(100):
        state, metrics = algorithm.round(state, data.cohort(t), jax.random.key(1))
        drawn.append(int(metrics.clients))
    reach = -float(state.params[0]) / sum(drawn)
    z = float(state.params[1:].std()) / 10 / reach
    event = dp_accounting.PoissonSampledDpEvent(
        np.mean(drawn) / 200, dp_accounting.GaussianDpEvent(z)
    )
    measured = dp_accounting.pld.PLDAccountant().compose(event, 100).get_epsilon(1e-5)
    assert reach == pytest.approx(0.5 / 20, rel=0.03)
    assert PLAN.guarantee(rounds=100, delta=1e-5).epsilon == pytest.approx(measured, rel=0.08)


def test_a_plan_is_a_frozen_value():
    assert len({PLAN, dataclasses.replace(PLAN, _drawn=None)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        PLAN.cohort_size = 5


@pytest.mark.parametrize(
    "twice", [{"cohort_size": 5}, {"clipping": PLAN.clipping}, {"noise": PLAN.noise}]
)
def test_nothing_can_be_said_beside_the_plan(twice):
    with pytest.raises(ValueError, match="the plan sets"):
        build(plan=PLAN, **twice)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "sampler",
    [fl_jax.CohortSampler(200, 50), fl_jax.CohortSampler(200, 20, sampling="fixed")],
)
def test_another_samplers_cohort_is_refused(sampler, streamed):
    algorithm, data = build(plan=PLAN), data_of(sampler)
    take, cohort = (
        (algorithm.stream_round, data.waves(0)) if streamed else (algorithm.round, data.cohort(0))
    )
    with pytest.raises(ValueError, match=r"plan\.sampler"):
        take(algorithm.init(ZEROS), cohort, jax.random.key(2))


def test_without_a_plan_a_divisor_that_is_not_the_samplers_draws_a_warning():
    algorithm = build(cohort_size=5, clipping=PLAN.clipping, noise=PLAN.noise)
    with pytest.warns(UserWarning, match="draws 20 clients and the round divides by 5"):
        algorithm.round(algorithm.init(ZEROS), data_of(PLAN.sampler()).cohort(0), jax.random.key(3))


@dataclasses.dataclass
class Unclipped:
    sensitivity: float

    def __call__(self, update):
        return update


@pytest.mark.parametrize("with_plan", [False, True])
def test_the_bound_is_read_once(with_plan):
    rule = Unclipped(0.5)
    options = {"plan": fl_jax.PrivacyPlan(1, 1, rule)}
    algorithm = build(**options if with_plan else {"cohort_size": 1, "clipping": rule})
    state = algorithm.init(ZEROS)
    for clients in (1, 9):  # A new shape is traced anew.
        after, _ = algorithm.stream_round(state, [ones(clients)], jax.random.key(4))
        assert float(after.params[0]) == pytest.approx(-0.5 * clients)
        rule.sensitivity = 50


def test_a_subclass_of_a_built_in_rule_is_called_and_held_to_its_bound():
    class Flipped(fl_jax.GlobalClip):
        def __call__(self, update):
            return -update

    algorithm = build(cohort_size=1, clipping=Flipped(0.5))
    state, _ = algorithm.round(algorithm.init(ZEROS), ones(1), jax.random.key(5))
    assert float(state.params[0]) == pytest.approx(0.5)


def test_only_the_librarys_own_noise_and_draws_are_accounted():
    class Silent(fl_jax.GaussianNoise):
        def add_to(self, total, sensitivity, key):
            return total

    class Everyone(fl_jax.CohortSampler):
        def draw(self, round_number):
            return np.arange(self.population)

    asked = {"rounds": 3, "delta": 1e-5}
    with pytest.raises(ValueError, match="ε of Silent is unknown"):
        PLAN.sampler().guarantee(Silent(1.5), **asked)
    with pytest.raises(ValueError, match="ε of Silent is unknown"):
        dataclasses.replace(PLAN, noise=Silent(1.5))
    with pytest.raises(ValueError, match="Everyone"):
        Everyone(200, 20).guarantee(PLAN.noise, **asked)
    with pytest.raises(ValueError, match="no ε without noise"):
        dataclasses.replace(PLAN, noise=None).guarantee(**asked)
