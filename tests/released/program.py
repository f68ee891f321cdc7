"""A user's program, which uses only what the README, docs/ and docstrings of ad02207 show.

It may be added to, but no line of it may change to suit a later release. It relies on no submodule,
no order of a tuple's fields, nothing inside `optimizer_state`, and no seed's random numbers.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fl_jax

FED_AVG = {"client_optimizer": optax.sgd(1.0), "server_optimizer": optax.sgd(1.0)}


def readme():
    """Returns the weights, which should be near (3, 3), and their guarantee."""
    rng = np.random.default_rng(0)
    users = [rng.normal(3, 1, size=(rng.integers(1, 20), 2)) for _ in range(5000)]

    def squared_distance(centre, batch, key):
        return ((batch - centre[None]) ** 2).mean()

    plan = fl_jax.PrivacyPlan(
        population=len(users),
        cohort_size=100,
        clipping=fl_jax.PerLayerClip(0.5),
        noise=fl_jax.GaussianNoise(1.0),
    )
    data = fl_jax.ClientData(users, plan.sampler(seed=0), batch_size=4, steps=2)
    algorithm = fl_jax.federated_averaging(
        squared_distance,
        plan=plan,
        client_optimizer=optax.sgd(0.2),
        server_optimizer=optax.sgd(1.0),
    )
    state = algorithm.init(np.zeros(2))
    for t in range(50):
        state, _ = algorithm.round(state, data.cohort(t), jax.random.key(0))
    return state.params, plan.guarantee(rounds=50, delta=1e-5)


def regression_loss(params, batch, key):
    points, mask = batch
    errors = points @ params["body"] + params["head"]["bias"] - params["target"]
    return jnp.sum(errors**2 * mask) / 2, {"examples": mask.sum()}


def regression(clients, params, *, rounds, streamed):
    """Without noise. Returns the last state, and each round's clients and metrics."""
    sampler = fl_jax.CohortSampler(len(clients), 4, sampling="fixed", seed=3)
    data = fl_jax.ClientData(
        clients, sampler, batch_size=2, epochs=1, shuffle=False, weight_cap=4, with_mask=True
    )
    algorithm = fl_jax.federated_averaging(
        regression_loss,
        client_optimizer=optax.sgd(0.05),
        server_optimizer=optax.sgd(0.5, momentum=0.9),
        cohort_size=4,
        clipping=fl_jax.GlobalClip(bound=0.4),
        has_aux=True,
        proximal=0.1,
        mesh=jax.make_mesh((1,), ("clients",), devices=jax.devices()[:1]),
        clients_per_chunk=2,
        freeze=["targ*"],
    )
    state, key, history = algorithm.init(params), jax.random.key(7), []
    for t in range(rounds):
        if streamed:
            state, metrics = algorithm.stream_round(
                state, data.waves(t, width=2), key, donate=t > 0
            )
        else:
            state, metrics = algorithm.round(state, data.cohort(t), key)
        history.append((sampler.draw(round_number=t), metrics))
    return state, history


def linear_loss(params, batch, key):
    """Under `FED_AVG`, one step makes a client's update the mean of its batch."""
    return sum(jnp.sum(params[name] * batch[name].mean(0)) for name in params)


@dataclasses.dataclass
class Doubled:
    """A rule that returns more than it declares."""

    sensitivity: float

    def __call__(self, update):
        return jax.tree.map(lambda x: 2 * x, update)


class Remembering:
    """Halves each update, and gives the optimizer the total of all the means so far."""

    def init(self, weights):
        return jax.tree.map(jnp.zeros_like, weights)

    def encode(self, update, state, key):
        return jax.tree.map(lambda x: x / 2, update)

    def decode(self, mean, state, key):
        total = jax.tree.map(jnp.add, mean, state)
        return total, total


def own_cohort(updates, step_mask, weights, *, rounds, **options):
    """Takes rounds of one hand-made cohort inside `lax.scan`, and returns the weights."""
    batches = {"w": updates[:, None, None]}
    cohort = fl_jax.Cohort(batches, step_mask, client_ids=np.array([5, 9, 2]), weights=weights)
    algorithm = fl_jax.federated_averaging(linear_loss, **FED_AVG, **options)

    def one_round(state, _):
        return algorithm.round(state, cohort, jax.random.key(0))

    state, _ = jax.lax.scan(one_round, algorithm.init({"w": jnp.zeros(2)}), length=rounds)
    return state.params["w"]


def clients_with(update, population):
    return [{name: np.float32(x)[None] for name, x in update.items()}] * population


def noise_alone(plan, *, rounds, size):
    """Each round's step [rounds, size] with updates of 0. The second half is a phase of its own."""
    zero = {"w": np.zeros(size, "float32")}
    clients = clients_with(zero, plan.population)
    data = fl_jax.ClientData(clients, plan.sampler(seed=1), batch_size=1, steps=1)
    algorithm = fl_jax.federated_averaging(linear_loss, plan=plan, **FED_AVG)
    state, key, weights = algorithm.init(zero), jax.random.key(2), [zero["w"]]
    for last in (rounds // 2, rounds):
        for t in range(int(state.round), last):
            state, _ = algorithm.round(state, data.cohort(t), key)
            weights.append(np.asarray(state.params["w"]))
        state = algorithm.next_phase(state)
    return np.diff(weights, axis=0)


def without_a_plan(size):
    """One noisy round inside the user's own jit, from replaced weights."""
    sampler, noise = fl_jax.CohortSampler(40, 8), fl_jax.GaussianNoise(multiplier=2.0)
    zero = {"w": np.zeros(size, "float32")}
    data = fl_jax.ClientData(clients_with(zero, 40), sampler, batch_size=1, steps=1)
    algorithm = fl_jax.federated_averaging(
        linear_loss, cohort_size=8, clipping=fl_jax.GlobalClip(0.5), noise=noise, **FED_AVG
    )
    state = algorithm.init(zero)._replace(params={"w": jnp.ones(size)})
    state, _ = jax.jit(algorithm.round)(state, data.cohort(0), jax.random.key(3))
    return state.params["w"], sampler.guarantee(noise, rounds=1, delta=1e-3)


def adapted_and_diagnosed(update):
    """All 200 clients send `update`. Returns a round's figures, and the bounds around it."""
    clipping = fl_jax.AdaptiveClip(0.1, quantile=0.5, rate=0.2, count_noise=1.0)
    plan = fl_jax.PrivacyPlan(200, 200, clipping, fl_jax.GaussianNoise(0.1))
    data = fl_jax.ClientData(clients_with(update, 200), plan.sampler(), batch_size=1, steps=1)
    algorithm = fl_jax.federated_averaging(linear_loss, plan=plan, **FED_AVG)
    first, key = algorithm.init(jax.tree.map(jnp.ones_like, update)), jax.random.key(4)
    cohort = data.cohort(0)
    layers = fl_jax.Diagnostics(algorithm, rounds=10)(first, cohort, key, redrawn=cohort)
    second, _ = algorithm.round(first, cohort, key)
    return layers, algorithm.bound(first), algorithm.bound(second)


def audited(noise_multiplier, claimed_epsilon):
    def my_algorithm(loss):
        clipping, noise = fl_jax.GlobalClip(0.1), fl_jax.GaussianNoise(noise_multiplier)
        return fl_jax.federated_averaging(
            loss, cohort_size=1, clipping=clipping, noise=noise, **FED_AVG
        )

    return fl_jax.audit(
        my_algorithm, bound=0.1, claimed_epsilon=claimed_epsilon, delta=1e-5, canaries=100
    )
