"""What a round does with loops, derivatives and code that was written for something else."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import fl_jax
from tests.federated.problem import KEY, build, mesh_of

THREES = fl_jax.Cohort(np.full((4, 1, 1), 3, "f"), np.ones((4, 1), bool))
COLLECTIVES = {
    "psum": lambda x: jax.lax.pmean(x, "clients"),
    "all_gather": lambda x: jax.lax.all_gather(x, "clients")[0],
    "ppermute": lambda x: jax.lax.ppermute(x, "clients", [(0, 1), (1, 0)]),
}
LONG_LOOP = """
import jax, numpy as np, optax, fl_jax
fl_jax.use_cpu_cores(4)
sgd = optax.sgd(0.1)
algorithm = fl_jax.federated_averaging(
    lambda w, x, _: ((w - x) ** 2).mean(), cohort_size=8, client_optimizer=sgd, server_optimizer=sgd
)
state, key = algorithm.init(np.zeros(2, "f")), jax.random.key(0)
cohort = fl_jax.Cohort(np.ones((8, 1, 2), "f"), np.ones((8, 1), bool))
for _ in range(3000):
    state, _ = algorithm.round(state, cohort, key)
    assert state.params.is_ready()
print(np.round(state.params, 3))
"""


def distance(weights, batch, key):
    return ((weights - batch) ** 2).mean() / 2


def first_round(loss=distance, **options):
    algorithm = build(loss, cohort_size=4, mesh=mesh_of(2), **options)
    return algorithm.round(algorithm.init(np.zeros(1, "f")), THREES, KEY)


def test_a_long_loop_on_four_cpu_devices_leaves_no_round_under_way():
    assert subprocess.check_output([sys.executable, "-c", LONG_LOOP]) == b"[1. 1.]\n"


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_over_clients_is_refused_in_a_loss_and_in_an_optimizer(name):
    mix = COLLECTIVES[name]
    with pytest.raises(fl_jax.UsageError, match=name):
        first_round(lambda weights, batch, key: distance(weights, jax.jit(mix)(batch), key))
    with pytest.raises(fl_jax.UsageError, match=name):
        first_round(client_optimizer=optax.stateless(lambda slope, _: mix(slope)))


def test_a_round_in_which_all_diverge_has_no_loss():
    _, metrics = first_round(client_optimizer=optax.sgd(np.inf))
    assert (np.isnan(metrics.loss), metrics.non_finite) == (True, 4)


def test_a_derivative_through_noise_is_true_or_an_error():
    def weight(rate, noise):
        """3 × rate and a little noise, since no update reaches the bound."""
        private = {"clipping": fl_jax.GlobalClip(10.0), "noise": noise}
        return first_round(client_optimizer=optax.sgd(rate), **private)[0].params[0]

    assert jax.jacfwd(weight)(0.1, fl_jax.GaussianNoise(0.001)) == pytest.approx(3)
    with pytest.raises(ValueError, match="Reverse-mode"):
        jax.grad(weight)(0.1, fl_jax.GaussianNoise(0.001))
    with pytest.raises(fl_jax.UsageError, match="no derivative"):
        jax.jacfwd(weight)(0.1, fl_jax.SkellamNoise(0.001))
