"""A mechanism of your own, with state: each client rounds its update to a grid, at random."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

import fl_jax


@dataclasses.dataclass(frozen=True)
class Quantiser:
    """Its state is the grid's step, which follows the size of the noisy mean update."""

    first_step: float = 1e-4

    def init(self, weights: PyTree) -> Array:
        return jnp.float32(self.first_step)

    def encode(self, update: PyTree, step: Array, key: PRNGKeyArray) -> PyTree:
        dither = optax.tree.random_like(key, update, jax.random.uniform)
        return jax.tree.map(lambda x, u: step * jnp.floor(x / step + u), update, dither)

    def decode(self, mean: PyTree, step: Array, key: PRNGKeyArray) -> tuple[PyTree, Array]:
        typical = optax.tree.norm(mean) / optax.tree.size(mean) ** 0.5
        return mean, 0.9 * step + 0.1 * typical


# To train with it: federated_averaging(..., aggregator=Quantiser()), or, from this folder,
# fl-jax run lamb_perlayer aggregator.kind=own_aggregator:Quantiser
if __name__ == "__main__":
    plan = fl_jax.PrivacyPlan(10_000, 100, fl_jax.GlobalClip(0.1), fl_jax.GaussianNoise(1.0))
    for name, clause in fl_jax.check_mechanism(plan, Quantiser()).items():
        print(f"{name}: {clause.figure:.3g}, of {clause.limit:.3g} allowed")
    print(plan.guarantee(rounds=1000, delta=1e-5))
