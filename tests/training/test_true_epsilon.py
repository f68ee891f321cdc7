"""Weighs what a real run did to its weights against the ε that it printed.

The server takes plain steps of rate 1, so each round moves the weights by (sum + noise) / S. Every
client sends a hundred times the bound along one known direction. What lies along that direction
gives one client's reach and the number who took part, and what lies across it gives the noise.
"""

import itertools
import re

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from scipy import stats

from fl_jax.cli.main import main
from tests.small_runs import lines, small, with_secret

# With this many clients, the noise blurs their reach by 0.6%, and the measured ε by about 1%.
POPULATION, COHORT_SIZE, ROUNDS, BOUND, Z, DELTA = 160, 40, 13, 0.01, 0.8, 1e-5


class Overreaching:
    def __init__(self, bound):
        self.sensitivity = bound

    def __call__(self, update):
        each = 100 * self.sensitivity / optax.tree.size(update) ** 0.5
        return jax.tree.map(lambda x: jnp.full_like(x, each), update)


@pytest.fixture(scope="module")
def observed(make_corpus, tmp_path_factory):
    """The run's folder, and each round's sum with its noise, in units of the bound."""
    rows = [("train", f"s{k}", text, 0.5) for k in range(POPULATION) for text in ("a", "b")]
    corpus = make_corpus([*rows, ("test", "held out", "a b", 0.5)])
    out = with_secret(tmp_path_factory.mktemp("weighed"))
    settings = [
        *(f"rounds={ROUNDS}", f"cohort_size={COHORT_SIZE}", f"privacy.noise_multiplier={Z}"),
        *("server.optimizer=sgd", "server.learning_rate=1", "splits.dev=null"),
        *("checkpoint.every=1", f"checkpoint.keep={ROUNDS}"),
        f"clipping.kind={__name__}:Overreaching",
    ]
    # Half of the rounds come from a resumed run, which must not begin the noise again.
    assert main(["run", "lamb_perlayer", *small(corpus, out, *settings, "rounds=6")]) == 0
    assert main(["run", "lamb_perlayer", *small(corpus, out, *settings)]) == 0

    def weights(number):
        arrays = ocp.PyTreeCheckpointer().restore(out / f"checkpoints/{number}/weights")["arrays"]
        return np.concatenate([arrays[name].ravel() for name in sorted(arrays)]).astype(float)

    steps = -np.diff([weights(number) for number in range(1, ROUNDS + 1)], axis=0)
    return out, steps * COHORT_SIZE / BOUND


def along(sums):
    return sums.sum(axis=1) / np.sqrt(sums.shape[1])


def across(sums):
    return sums - sums.mean(axis=1, keepdims=True)


def test_the_noise_has_the_size_that_was_asked_for_in_every_round(observed):
    for noise in across(observed[1]):
        assert stats.kstest(noise, stats.norm(scale=Z).cdf).pvalue > 1e-4


def test_no_two_rounds_share_their_noise(observed):
    noises = across(observed[1])
    for one, other in itertools.combinations(noises, 2):
        assert abs(np.corrcoef(one, other)[0, 1]) < 5 / np.sqrt(noises.shape[1])


def test_each_client_moves_the_sum_by_the_bound(observed):
    out, sums = observed
    clients = [line["clients"] for line in lines(out / "metrics.jsonl")[1:]]
    assert np.abs(along(sums) - clients).max() < 4.5 * Z


def test_as_many_clients_take_part_as_are_accounted(observed):
    count = round(along(observed[1]).sum())
    trials, rate = POPULATION * (ROUNDS - 1), COHORT_SIZE / POPULATION
    assert stats.binomtest(min(count, trials), trials, rate).pvalue > 1e-3


def test_the_printed_epsilon_is_that_of_the_mechanism_in_the_weights(observed, capsys):
    out, sums = observed
    assert main(["run", str(out / "config.yaml")]) == 0
    printed = float(re.search(r"^ε = ([\d.]+) at", capsys.readouterr().out, re.MULTILINE)[1])
    clients = sum(line["clients"] for line in lines(out / "metrics.jsonl")[1:])
    reach = along(sums).sum() / clients
    z = float(across(sums).std() / reach)
    assert z > 0.3, "far too little noise, and the oracle would take gigabytes to say how little"
    gaussian = dp_accounting.GaussianDpEvent(z)
    event = dp_accounting.PoissonSampledDpEvent(COHORT_SIZE / POPULATION, gaussian)
    measured = dp_accounting.pld.PLDAccountant().compose(event, ROUNDS).get_epsilon(DELTA)
    assert printed == pytest.approx(measured, rel=0.05)
