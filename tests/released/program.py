"""A user's program, written against 6e9b9a6. program.json is what it printed there.

It may be added to, but no line of it may change to suit a later release.
"""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fl_jax

KEY_SEED = 7


@dataclasses.dataclass
class Halved:
    sensitivity: float

    def __call__(self, update):
        return jax.tree.map(lambda x: x / 2, update)


def loss(params, batch, key):
    points, mask = batch
    kept = jax.random.bernoulli(key, 0.9, mask.shape) & mask
    errors = (points @ params["body"] + params["head"][None] - params["fixed"][None]) ** 2
    return jnp.sum(errors * kept[:, None]), {"examples": mask.sum()}


def plain(tree):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), tree)


def trained(clipping, sampling="poisson", streamed=False):
    rng = np.random.default_rng(0)
    clients = [rng.normal(size=(1 + k % 5, 3)).astype("float32") for k in range(40)]
    sampler = fl_jax.CohortSampler(40, 8, sampling=sampling, seed=3)
    data = fl_jax.ClientData(clients, sampler, batch_size=2, epochs=1, weight_cap=4, with_mask=True)
    noise = fl_jax.GaussianNoise(multiplier=0.8)
    algorithm = fl_jax.federated_averaging(
        loss,
        client_optimizer=optax.sgd(0.05),
        server_optimizer=optax.adam(0.1),
        cohort_size=8,
        clipping=clipping,
        noise=noise,
        has_aux=True,
        proximal=0.1,
        mesh=jax.make_mesh((1,), ("d",), devices=jax.devices()[:1]),
        clients_per_chunk=2,
        freeze=["fixed"],
    )
    assert isinstance(algorithm, fl_jax.FederatedAveraging)
    assert isinstance(clipping, fl_jax.Clipping)
    assert (algorithm.noise, algorithm.cohort_size, algorithm.mesh.size) == (noise, 8, 1)
    params = {"body": np.ones((3, 2), "float32"), "head": np.ones(2), "fixed": np.arange(2.0)}
    state, key = algorithm.init(params), jax.random.key(KEY_SEED)
    for t in range(3):
        if streamed:
            state, metrics = algorithm.stream_round(state, data.waves(t, width=4), key)
        else:
            state, metrics = algorithm.round(state, data.cohort(t), key)
        state = fl_jax.ServerState(*jax.device_get(state))
    params, optimizer_state, taken = state
    loss_, steps, aux, drawn, non_finite, clipped, update_norm = fl_jax.RoundMetrics(*metrics)
    found = {
        "params": plain(params),
        "adam_count": int(optimizer_state[0].count),
        "round": int(taken),
        "metrics": plain([loss_, steps, aux, drawn, non_finite, clipped, update_norm]),
        "cohort": sampler.draw(round_number=2).tolist(),
        "guarantee": dataclasses.asdict(sampler.guarantee(noise, rounds=3, delta=1e-3)),
    }
    if streamed:
        diagnose = fl_jax.Diagnostics(algorithm, rounds=3, direction=optax.identity())
        layers = diagnose(state, data.waves(3), key, redrawn=data.waves(3))
        found["layers"] = {name: layer["signal_to_noise"] for name, layer in layers.items()}
    return found


def own_cohort():
    batches = np.arange(6, dtype="float32").reshape(3, 2)
    mask = np.array([[1, 1], [1, 0], [0, 0]], bool)
    cohort = fl_jax.Cohort(batches, mask, client_ids=[5, 9, 2], weights=[1, 0.5, 1])
    algorithm = fl_jax.federated_averaging(
        lambda w, x, key: (w - x) ** 2,
        client_optimizer=optax.sgd(0.25),
        server_optimizer=optax.sgd(1.0),
        cohort_size=2.5,
    )
    state, _ = jax.jit(algorithm.round)(algorithm.init(1.0), cohort, jax.random.key(0))
    return float(state.params)


def accounting():
    setting = {"population": 10_000, "cohort_size": 100, "rounds": 100, "delta": 1e-5}
    asked = [{"noise_multiplier": 1.0}, {"sigma": 0.02, "accountant": "rdp"}, {"epsilon": 2.0}]
    found = [fl_jax.privacy_guarantee(**setting, **noise) for noise in asked]
    deployments = fl_jax.Deployments(sigma=0.01, rounds=10, delta=1e-5)
    found += [deployments.guarantee(5000, 100), *deployments.table([1000], [100]).values()]
    assert all(isinstance(guarantee, fl_jax.Guarantee) for guarantee in found)
    return {
        "guarantees": [dataclasses.asdict(guarantee) for guarantee in found],
        "usual": [deployments.usual_cohort_sizes(), deployments.usual_populations()],
        "smallest": deployments.smallest_population(100, epsilon=100.0)[0],
    }


def audited():
    def make(canary_loss):
        return fl_jax.federated_averaging(
            canary_loss,
            client_optimizer=optax.sgd(1.0),
            server_optimizer=optax.sgd(1.0),
            cohort_size=1,
            clipping=fl_jax.GlobalClip(0.1),
            noise=fl_jax.GaussianNoise(0.01),
        )

    found = fl_jax.audit(make, bound=0.1, claimed_epsilon=0.1, delta=1e-5, canaries=60, seed=1)
    assert isinstance(found, fl_jax.Audit)
    return dataclasses.asdict(found) | {"refuted": bool(found.refuted)}


def parts():
    update = {"a": jnp.array([3.0, 4.0]), "b": jnp.array([12.0])}
    rule = fl_jax.PerLayerClip(bound=1.0, split="dim", rule="cap", budgets={"a": 2})
    noisy = fl_jax.GaussianNoise(2.0).add_to(update, 0.5, jax.random.key(1))
    return plain([rule(update), rule.layer_bounds(update), rule.sensitivity, noisy])


def results():
    fl_jax.use_cpu_cores()
    assert issubclass(fl_jax.UsageError, ValueError)
    return {
        "global": trained(fl_jax.GlobalClip(bound=0.2), sampling="fixed"),
        "per_layer": trained(fl_jax.PerLayerClip(0.2, "dim", budgets={"head": 2}), streamed=True),
        "own_rule": trained(Halved(0.1)),
        "own_cohort": own_cohort(),
        "accounting": accounting(),
        "audit": audited(),
        "parts": parts(),
    }


if __name__ == "__main__":
    print(json.dumps(results(), indent=1))
