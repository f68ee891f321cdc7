"""A Flax model of your own, trained privately on data that is not speech: points on two rings."""

import jax
import numpy as np
import optax
from flax import nnx

import fl_jax

USERS, COHORT_SIZE, ROUNDS = 2000, 100, 60

fl_jax.use_cpu_cores()
rng, rngs = np.random.default_rng(0), nnx.Rngs(0)


def rings(count: int) -> tuple[np.ndarray, np.ndarray]:
    labels, angles = rng.integers(2, size=count), rng.uniform(0, 2 * np.pi, count)
    points = (1 + labels[:, None]) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return (points + rng.normal(0, 0.1, (count, 2))).astype("float32"), labels


model = nnx.Sequential(nnx.Linear(2, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 2, rngs=rngs))
graph, params = nnx.split(model)


def loss(params: nnx.State, batch: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
    points, labels = batch
    logits = nnx.merge(graph, params)(points)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


clipping, noise = fl_jax.PerLayerClip(0.05, split="dim"), fl_jax.GaussianNoise(1.0)
plan = fl_jax.PrivacyPlan(USERS, COHORT_SIZE, clipping, noise)
users = [rings(1 + user % 20) for user in range(USERS)]
data = fl_jax.ClientData(users, plan.sampler(seed=0), batch_size=4, steps=2)
algorithm = fl_jax.federated_averaging(
    loss,
    client_optimizer=optax.sgd(0.1),
    server_optimizer=optax.adam(0.05),
    plan=plan,
)

state, key = algorithm.init(params), jax.random.key(0)
for t in range(ROUNDS):
    state, metrics = algorithm.round(state, data.cohort(t), key)

points, labels = rings(1000)
accuracy = np.mean(nnx.merge(graph, state.params)(points).argmax(axis=1) == labels)
print(f"accuracy {accuracy:.1%}", plan.guarantee(delta=1e-4), sep="\n")
