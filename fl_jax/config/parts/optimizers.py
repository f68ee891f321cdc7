"""Optimizers and learning-rate schedules from their settings."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from fl_jax.config import plugins
from fl_jax.config.settings import Optimizer, Server
from fl_jax.errors import UsageError
from fl_jax.federated.server import at_rate, described
from fl_jax.trees.layers import map_layers
from fl_jax.trees.stacks import stack_like, unstack


def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    scaled: bool = True,
) -> optax.GradientTransformation:
    """`optax.lamb`, with a trust ratio for each layer of a stack too."""
    return optax.chain(
        optax.scale_by_adam(b1, b2, eps),
        optax.add_decayed_weights(weight_decay),
        _scale_by_trust_ratio(0.0) if scaled else optax.identity(),
        optax.scale_by_learning_rate(learning_rate),
    )


def lars(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: float = 0.0,
    trust_coefficient: float = 0.001,
    eps: float = 0.0,
    momentum: float = 0.9,
) -> optax.GradientTransformation:
    """`optax.lars`, but a tensor of norm zero keeps the trust coefficient.

    optax sets that tensor's whole ratio to 1, which moves a zero bias hundreds of times too far.
    """
    return optax.chain(
        optax.add_decayed_weights(weight_decay),
        _scale_by_trust_ratio(eps),
        optax.scale(trust_coefficient),
        optax.scale_by_learning_rate(learning_rate),
        optax.trace(momentum),
    )


def _scale_by_trust_ratio(eps: float) -> optax.GradientTransformation:
    def scale(update: Array, layer: Array) -> Array:
        return optax.scale_by_trust_ratio(eps=eps).update(update, optax.EmptyState(), layer)[0]

    return optax.stateless(lambda updates, params: map_layers(scale, updates, params))


OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "lamb": lamb,
    "lars": lars,
    "adam": optax.adam,
    "adamw": optax.adamw,
    "yogi": optax.yogi,
    "adagrad": optax.adagrad,
    "sgd": optax.sgd,
}

_OPTAX_NAMES = {
    "momentum": "momentum",
    "beta1": "b1",
    "beta2": "b2",
    "epsilon": "eps",
    "weight_decay": "weight_decay",
    "trust_coefficient": "trust_coefficient",
}


def build_optimizer(
    section: str,
    settings: Optimizer,
    learning_rate: optax.ScalarOrSchedule,
    built_in: Mapping[str, Callable[..., optax.GradientTransformation]] = OPTIMIZERS,
) -> optax.GradientTransformation:
    """Settings that are not given keep optax's defaults; one that does not apply is refused."""
    if plugins.is_import_path(settings.optimizer):
        make = plugins.load(f"{section}.optimizer", settings.optimizer, settings.options, 1)
    elif settings.optimizer in OPTIMIZERS and not settings.options:
        make = built_in[settings.optimizer]
    else:
        raise UsageError(
            f"{section}.optimizer must be one of {', '.join(OPTIMIZERS)}, or an import path such "
            f"as optax:lion, which alone takes {section}.options; got {settings.optimizer}"
        )
    options: dict[str, Any] = {}
    for key, name in _OPTAX_NAMES.items():
        if (value := getattr(settings, key)) is None:
            continue
        if name not in inspect.signature(make).parameters:
            raise UsageError(f"{settings.optimizer} has no {key}: set {section}.{key}=null.")
        options[name] = value
    optimizer = make(learning_rate, **options)
    if plugins.is_import_path(settings.optimizer):
        optimizer = _by_layer(optimizer)
    if settings.clip_norm is None:
        return optimizer
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm), optimizer)


def _by_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """A user's optimizer would take a stack of blocks for one layer, so it gets them apart."""

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> PyTree:
        own = {name: unstack(value) for name, value in extra.items()}
        if "value_fn" in extra:
            own["value_fn"] = lambda layers: extra["value_fn"](stack_like(params, layers))
        apart, state = optax.with_extra_args_support(optimizer).update(
            unstack(updates), state, unstack(params), **own
        )
        return stack_like(updates, apart), state

    return optax.GradientTransformationExtraArgs(lambda x: optimizer.init(unstack(x)), update)


def build_client_optimizer(client: Optimizer) -> optax.GradientTransformation:
    own = Optimizer(**{x.name: getattr(client, x.name) for x in dataclasses.fields(Optimizer)})
    rateless = dataclasses.replace(own, learning_rate=1.0)
    return _at_own_rate(client, lambda rate: build_optimizer("client", rateless, rate))


def build_server_optimizer(server: Server, rounds: int) -> optax.GradientTransformation:
    # Runs share a program unless `make` sees a difference, so it is shown only what it needs.
    rateless = dataclasses.replace(server, learning_rate=1.0)
    rounds = rounds if server.decay == "cosine" else 0

    def make(rate: ArrayLike) -> optax.GradientTransformation:
        return build_optimizer("server", rateless, build_schedule(rateless, rounds, rate))

    return _at_own_rate(server, make)


def _at_own_rate(
    settings: Optimizer, make: Callable[[Any], optax.GradientTransformation]
) -> optax.GradientTransformation:
    """A user's own optimizer may need its rate as a plain number, and is compiled with it."""
    if plugins.is_import_path(settings.optimizer):
        return make(settings.learning_rate)
    return at_rate(make, settings.learning_rate)


def build_direction(server: Server) -> optax.GradientTransformation:
    """Gives the u of the trust ratio ‖θ‖/‖u‖, from the state of the server's optimizer."""
    if server.optimizer == "lars":
        return described(optax.stateless(functools.partial(_lars_direction, server)), server)
    unscaled = OPTIMIZERS | {"lamb": functools.partial(lamb, scaled=False)}
    direction = build_optimizer("server", server, optax.constant_schedule(1.0), unscaled)
    return direction if plugins.is_import_path(server.optimizer) else described(direction, server)


def _lars_direction(server: Server, mean: PyTree, params: PyTree) -> PyTree:
    if server.clip_norm:
        mean = optax.projections.projection_l2_ball(mean, server.clip_norm)
    return optax.tree.add_scale(mean, server.weight_decay or 0.0, params)


def build_schedule(server: Server, rounds: int, peak: ArrayLike | None = None) -> optax.Schedule:
    """The server's rate in each round, counted from 0: a linear warm-up times the decay."""
    peak = server.learning_rate if peak is None else peak
    if server.decay == "cosine":
        period = server.decay_period or max(rounds - server.decay_start, 1)
        decay = optax.cosine_decay_schedule(1.0, period, server.decay_factor or 0.0)
    elif server.decay == "none":
        decay = optax.constant_schedule(1.0)
    else:
        decay = optax.exponential_decay(
            1.0, server.decay_period, server.decay_factor, staircase=server.decay == "step"
        )

    def schedule(taken: Array) -> Array:
        warmth = jnp.minimum((taken + 1) / max(server.warmup_rounds, 1), 1)
        return peak * warmth * decay(jnp.maximum(taken - server.decay_start, 0))

    return schedule
