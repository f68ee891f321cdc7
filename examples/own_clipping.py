"""A clipping rule of your own: each client sends only the signs of its update."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

import fl_jax


@dataclasses.dataclass(frozen=True)
class SignClip:
    """The noise follows `sensitivity`, and the round scales down any result that exceeds it."""

    sensitivity: float

    def __call__(self, update: PyTree) -> PyTree:
        step = self.sensitivity / optax.tree.size(update) ** 0.5
        return jax.tree.map(lambda x: step * jnp.sign(x), update)


# Signs find the clients' median, 1, where the outliers would drag a mean to 100.
values = np.random.default_rng(0).normal(1, 1, (2000, 1, 3))
values[::100] = 10_000
plan = fl_jax.PrivacyPlan(len(values), 100, clipping=SignClip(0.2), noise=fl_jax.GaussianNoise(1.0))
data = fl_jax.ClientData(list(values), plan.sampler(seed=0), batch_size=1, steps=1)
algorithm = fl_jax.federated_averaging(
    lambda centre, batch, key: jnp.sum((batch - centre[None]) ** 2),
    client_optimizer=optax.sgd(0.1),
    server_optimizer=optax.sgd(1.0),
    plan=plan,
)

state = algorithm.init(np.zeros(3))
for t in range(60):
    state, metrics = algorithm.round(state, data.cohort(t), jax.random.key(0))
print(state.params, plan.guarantee(delta=1e-4), sep="\n")
