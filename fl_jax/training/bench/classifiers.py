"""Workloads that are not speech, written as a user would write them: with public names alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

import fl_jax

CLASSES = 10
LEARNING_RATE, BOUND, NOISE_MULTIPLIER = 0.05, 0.1, 1.0


class Cnn(nnx.Module):
    """That of pfl-research's CIFAR-10 benchmark."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, 32, (3, 3), padding="VALID", rngs=rngs)
        self.second = nnx.Conv(32, 64, (3, 3), padding="VALID", rngs=rngs)
        self.hidden = nnx.Linear(14 * 14 * 64, 128, rngs=rngs)
        self.head = nnx.Linear(128, CLASSES, rngs=rngs)

    def __call__(self, images: Float[Array, "n 32 32 3"], key: Array) -> Float[Array, "n classes"]:
        rngs = nnx.Rngs(key)
        maps = nnx.relu(self.second(nnx.relu(self.first(images))))
        pooled = maps.reshape(-1, 14, 2, 14, 2, 64).max(axis=(2, 4))
        flat = nnx.Dropout(0.25)(pooled, rngs=rngs).reshape(len(images), -1)
        return self.head(nnx.Dropout(0.5)(nnx.relu(self.hidden(flat)), rngs=rngs))


class Mlp(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(256, 256, rngs=rngs)
        self.head = nnx.Linear(256, CLASSES, rngs=rngs)

    def __call__(self, inputs: Float[Array, "n 256"], key: Array) -> Float[Array, "n classes"]:
        return self.head(nnx.relu(self.hidden(inputs)))


@dataclasses.dataclass(frozen=True)
class Classifier:
    """Each client of a Poisson cohort takes one pass over their random examples.

    Attributes:
      shape: Of one example.
      products: For each layer in turn, the multiplications of its forward pass on one example.
      examples: The fewest and the most that a client has.
    """

    network: Callable[[nnx.Rngs], Any]
    shape: tuple[int, ...]
    products: tuple[int, ...]
    population: int
    cohort_size: int
    examples: tuple[int, int]
    batch_size: int

    @property
    def steps(self) -> int:
        return -(-self.examples[1] // self.batch_size)

    @property
    def operations_per_client(self) -> float:
        """Each layer has three products, but the first needs no gradient for its input."""
        return 2 * (3 * sum(self.products) - self.products[0]) * sum(self.examples) / 2

    def example_counts(self) -> np.ndarray:
        return np.random.default_rng(0).integers(*self.examples, self.population, endpoint=True)

    def training(
        self, cohort_size: int, mesh: Mesh
    ) -> tuple[fl_jax.FederatedAveraging, fl_jax.ServerState, fl_jax.ClientData]:
        graph, params = nnx.split(self.network(nnx.Rngs(0)))

        def loss(params: nnx.State, batch: Any, key: Array) -> Array:
            (inputs, labels), is_real = batch
            logits = nnx.merge(graph, params)(inputs, key)
            each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return jnp.sum(each, where=is_real) / jnp.maximum(is_real.sum(), 1)

        plan = fl_jax.PrivacyPlan(
            self.population,
            cohort_size,
            fl_jax.PerLayerClip(BOUND, rule="cap"),
            fl_jax.GaussianNoise(NOISE_MULTIPLIER),
            secret=bytes(range(32)),  # So that every timing has the same cohorts.
        )
        algorithm = fl_jax.federated_averaging(
            loss,
            plan=plan,
            client_optimizer=optax.sgd(LEARNING_RATE),
            server_optimizer=optax.adam(1e-3),
            mesh=mesh,
        )
        data = fl_jax.ClientData(
            self._clients(),
            plan.sampler(seed=0),
            batch_size=self.batch_size,
            steps=self.steps,
            with_mask=True,
        )
        return algorithm, algorithm.init(params), data

    def _clients(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(1)
        return [
            (rng.random((count, *self.shape), "float32"), rng.integers(CLASSES, size=count))
            for count in self.example_counts().tolist()
        ]


CLASSIFIERS = {
    "cnn": Classifier(
        Cnn,
        shape=(32, 32, 3),
        products=(30 * 30 * 9 * 3 * 32, 28 * 28 * 9 * 32 * 64, 14 * 14 * 64 * 128, 128 * CLASSES),
        population=1000,
        cohort_size=50,
        examples=(50, 50),
        batch_size=10,
    ),
    "fedsgd": Classifier(
        Mlp,
        shape=(256,),
        products=(256 * 256, 256 * CLASSES),
        population=40_000,
        cohort_size=10_000,
        examples=(1, 4),
        batch_size=4,
    ),
}
