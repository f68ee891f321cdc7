"""A small regression problem, and the round as a plain float64 loop with hand-written gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fl_jax

LOCAL_RATE, LOCAL_CLIP = 0.1, 1.0
KEY = jax.random.key(0)


def mesh_of(devices):
    return jax.make_mesh((devices,), ("d",), devices=jax.devices()[:devices])


def make_params(seed=0, width=5):
    rng = np.random.default_rng(seed)
    shapes = {"hidden": (3, width), "bias": (width,), "out": (width,)}
    return {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}


def make_cohort(clients=7, steps=3, seed=1, **keywords):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(clients, steps, 4, 3)).astype("float32")
    # Targets of very different sizes, so that only some clients are clipped.
    y = rng.normal(size=(clients, steps, 4)) * rng.choice([0.1, 5], (clients, 1, 1))
    mask = rng.random((clients, steps)) < 0.7
    mask[:, -1] |= ~mask.any(axis=1)
    return fl_jax.Cohort((x, y.astype("float32")), mask, **keywords)


def select(cohort, clients):
    return jax.tree.map(lambda x: np.asarray(x)[clients], cohort)


def loss(params, batch, key):
    x, y = batch
    hidden = jnp.tanh(x @ params["hidden"] + params["bias"][None])
    return jnp.mean((hidden @ params["out"] - y) ** 2) / 2


def noisy_loss(params, batch, key):
    x, y = batch
    return loss(params, (x * jax.random.bernoulli(key, 0.5, x.shape), y), key)


def build(loss_fn=loss, **options):
    defaults = {
        "client_optimizer": optax.chain(
            optax.clip_by_global_norm(LOCAL_CLIP), optax.sgd(LOCAL_RATE)
        ),
        "server_optimizer": optax.sgd(1.0),
        "cohort_size": 8,
        "secret": bytes(32),
    }
    return fl_jax.federated_averaging(loss_fn, **defaults | options)


def movement(algorithm, cohort, params=None):
    """start − end of one round, flat. With the default server, that is the mean update."""
    params = make_params() if params is None else params
    run = algorithm.round if isinstance(cohort, fl_jax.Cohort) else algorithm.stream_round
    state, _ = run(algorithm.init(params), cohort, KEY)
    return flat(params) - flat(state.params)


def flat(tree):
    return np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])


def gradient(params, x, y):
    hidden = np.tanh(x @ params["hidden"] + params["bias"])
    error = (hidden @ params["out"] - y) / len(y)
    inner = np.outer(error, params["out"]) * (1 - hidden**2)
    return {"hidden": x.T @ inner, "bias": inner.sum(axis=0), "out": hidden.T @ error}


def local_update(params, cohort, client, proximal=0.0):
    start = {name: np.asarray(value, float) for name, value in params.items()}
    local = dict(start)
    for step in np.flatnonzero(cohort.step_mask[client]):
        grad = gradient(local, *(part[client, step].astype(float) for part in cohort.batches))
        grad = {name: grad[name] + proximal * (local[name] - start[name]) for name in grad}
        rate = LOCAL_RATE * min(1, LOCAL_CLIP / np.linalg.norm(flat(grad)))
        local = {name: local[name] - rate * grad[name] for name in local}
    return {name: start[name] - local[name] for name in start}


def clipped(update, rule):
    if rule is None:
        return update
    length = np.linalg.norm(flat(update))
    if isinstance(rule, fl_jax.GlobalClip):
        return {name: x * min(1, rule.bound / length) for name, x in update.items()}
    result = {}
    for name, x in update.items():
        share = x.size / flat(update).size if rule.split == "dim" else 1 / len(update)
        factor = rule.bound * np.sqrt(share) / np.linalg.norm(x)
        if rule.rule == "cap":
            result[name] = x * min(1, factor)
        else:
            result[name] = x * factor if length > rule.bound else x
    return result


def mean_update(params, cohort, rule=None, proximal=0.0, weights=None, cohort_size=8):
    total = {name: np.zeros(value.shape) for name, value in params.items()}
    for client in np.flatnonzero(cohort.step_mask.any(axis=1)):
        update = clipped(local_update(params, cohort, client, proximal), rule)
        for name in total:
            total[name] += update[name] * (1 if weights is None else weights[client])
    return {name: value / cohort_size for name, value in total.items()}


def rules(bound):
    per_layer = [
        fl_jax.PerLayerClip(bound, split, rule)
        for split in ("uniform", "dim")
        for rule in ("rescale", "cap")
    ]
    return [fl_jax.GlobalClip(bound), *per_layer]
