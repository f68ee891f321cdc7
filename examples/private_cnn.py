"""A Flax CNN, trained privately in one `lax.scan`. It learns which way an image's stripes run."""

import jax
import numpy as np
import optax
from flax import nnx

import fl_jax

USERS, COHORT_SIZE, ROUNDS, NOISE_MULTIPLIER = 3000, 60, 30, 1.0
SIDE, DIRECTIONS = 12, 4

Batch = tuple[jax.Array, jax.Array]

fl_jax.use_cpu_cores()
rng = np.random.default_rng(0)


def made_up_user() -> tuple[np.ndarray, np.ndarray]:
    """Images and their labels. Users differ in how many they have, and in their stripes' width."""
    count, frequency = rng.integers(2, 13), rng.uniform(1, 2)
    labels = rng.integers(DIRECTIONS, size=count)
    angles = np.pi / DIRECTIONS * labels[:, None, None]
    rows, columns = np.mgrid[:SIDE, :SIDE]
    across = rows * np.cos(angles) + columns * np.sin(angles)
    stripes = np.sin(frequency * across + rng.uniform(0, 2 * np.pi, angles.shape))
    return rng.normal(stripes, 0.7).astype("float32")[..., None], labels


class Cnn(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 8, (3, 3), padding="VALID", rngs=rngs)
        self.second = nnx.Conv(8, 16, (3, 3), strides=2, padding="VALID", rngs=rngs)
        self.head = nnx.Linear(16, DIRECTIONS, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        maps = nnx.relu(self.second(nnx.relu(self.first(images))))
        return self.head(maps.mean(axis=(1, 2)))


graph, params = nnx.split(Cnn(nnx.Rngs(0)))


def loss(params: nnx.State, batch: Batch, key: jax.Array) -> jax.Array:
    images, labels = batch
    logits = nnx.merge(graph, params)(images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def metrics(params: nnx.State, batch: Batch) -> dict[str, jax.Array]:
    images, labels = batch
    return {"accuracy": nnx.merge(graph, params)(images).argmax(axis=-1) == labels}


users = [made_up_user() for _ in range(USERS)]
held_out = [made_up_user() for _ in range(200)]

clipping, noise = fl_jax.GlobalClip(0.1), fl_jax.GaussianNoise(NOISE_MULTIPLIER)
plan = fl_jax.PrivacyPlan(USERS, COHORT_SIZE, clipping, noise)
data = fl_jax.ClientData(users, plan.sampler(seed=0), batch_size=4, steps=2)
algorithm = fl_jax.federated_averaging(
    loss, plan=plan, client_optimizer=optax.sgd(0.1), server_optimizer=optax.adam(0.03)
)

key = jax.random.key(0)  # A fixed key is safe: the noise comes from the plan's own secret.
state, _ = jax.lax.scan(
    lambda state, cohort: algorithm.round(state, cohort, key),
    algorithm.init(params),
    data.cohorts(0, ROUNDS),
)

# Scores carry no noise, so they are taken on people whom ε need not protect.
scores = algorithm.evaluate(state, held_out, metrics, batch_size=16)
guarantee = plan.guarantee(delta=1e-5)  # Of the rounds that the plan has really served.
print(f"accuracy {scores.mean['accuracy']:.1%} on {len(held_out)} held-out users")
print(f"ε = {guarantee.epsilon} at δ = {guarantee.delta}")
