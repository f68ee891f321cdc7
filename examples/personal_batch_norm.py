"""A Flax model with BatchNorm and dropout, on users whose sensors differ. Each keeps a norm.

Run it again with more rounds, and it goes on from its checkpoint:

    python personal_batch_norm.py runs/sensors 20
    python personal_batch_norm.py runs/sensors 40
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import fl_jax

USERS, COHORT_SIZE, FEATURES, CLASSES = 60, 20, 8, 4
Batch = tuple[np.ndarray, np.ndarray]


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.BatchNorm(FEATURES, momentum=0.7, rngs=rngs)
        self.hidden = nnx.Linear(FEATURES, 32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)  # No `rngs`: its masks come from the loss's key.
        self.head = nnx.Linear(32, CLASSES, rngs=rngs)

    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        x = nnx.relu(self.hidden(self.norm(x, use_running_average=key is None)))
        return self.head(x if key is None else self.dropout(x, rngs=nnx.Rngs(key)))


def readings(user: int, count: int, seed: int) -> Batch:
    """Every user sees the same classes, through a sensor with its own gains and offsets."""
    centres = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))
    sensor, rng = np.random.default_rng([1, user]), np.random.default_rng([2, user, seed])
    labels = rng.integers(CLASSES, size=count)
    points = centres[labels] + rng.normal(0, 0.3, (count, FEATURES))
    gains, offsets = sensor.uniform(0.5, 2, FEATURES), sensor.normal(0, 3, FEATURES)
    return (gains * points + offsets).astype("float32"), labels


def loss(params: nnx.State, batch: Batch, key: jax.Array) -> tuple[jax.Array, nnx.State]:
    model, (points, labels) = nnx.merge(graph, params, copy=True), batch
    value = optax.softmax_cross_entropy_with_integer_labels(model(points, key), labels).mean()
    return value, nnx.state(model, nnx.BatchStat)  # The new statistics, under their own names.


def accuracy(params: nnx.State, user: int) -> float:
    points, labels = readings(user, 50, seed=1)
    return float(np.mean(nnx.merge(graph, params)(points).argmax(axis=1) == labels))


def save(state: fl_jax.ServerState, folder: Path) -> None:
    """The checkpoint appears whole, or not at all."""
    unfinished = folder / "unfinished"
    unfinished.mkdir(parents=True, exist_ok=True)
    state.clients.save(unfinished / "clients.zip")
    np.savez(unfinished / "server.npz", *jax.tree.leaves(state._replace(clients=None)))
    unfinished.rename(folder / f"round-{int(state.round):06}")


def restored(fresh: fl_jax.ServerState, checkpoint: Path) -> fl_jax.ServerState:
    structure = jax.tree.structure(fresh._replace(clients=None))
    state = jax.tree.unflatten(structure, np.load(checkpoint / "server.npz").values())
    return state._replace(clients=fresh.clients.load(checkpoint / "clients.zip"))


fl_jax.use_cpu_cores()
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sensors")
rounds = int(sys.argv[2]) if len(sys.argv) > 2 else 20
graph, first_weights = nnx.split(Classifier(nnx.Rngs(0)))

plan = fl_jax.PrivacyPlan(USERS, COHORT_SIZE)
users = [readings(user, 40, seed=0) for user in range(USERS)]
data = fl_jax.ClientData(users, plan.sampler(seed=0), batch_size=16, steps=4)
algorithm = fl_jax.federated_averaging(
    loss,
    plan=plan,
    client_optimizer=optax.sgd(0.1),
    server_optimizer=optax.sgd(1.0, momentum=0.5),
    has_aux=True,
    local=["norm.*"],
)

state = algorithm.init(first_weights)
if checkpoints := sorted(folder.glob("round-*")):
    state = restored(state, checkpoints[-1])
for t in range(int(state.round), rounds):
    state, metrics = algorithm.round(state, data.cohort(t), jax.random.key(0))
    if (t + 1) % 10 == 0:
        save(state, folder)

own = np.mean([accuracy(algorithm.params_of(state, user), user) for user in range(USERS)])
shared = np.mean([accuracy(state.params, user) for user in range(USERS)])
print(f"After {state.round} rounds: {own:.1%} with each user's own norm, {shared:.1%} without")
