"""Builds a round from a user's loss, optimizers and privacy plan."""

from collections.abc import Sequence
from typing import Literal

import optax
from jax.sharding import Mesh

from fl_jax.checks import require_choice, require_count, require_positive
from fl_jax.errors import UsageError
from fl_jax.execution.placement import Placement
from fl_jax.federated.algorithm import Algorithm
from fl_jax.federated.client import LocalGradient, LocalTraining, LossFn
from fl_jax.federated.correction import Correction
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerOptimizer, described
from fl_jax.privacy.aggregator import Aggregator, Codec
from fl_jax.privacy.clipping import Clipping
from fl_jax.privacy.noise import Noise, SkellamNoise
from fl_jax.privacy.plan import PrivacyPlan, private_sum_of, private_sum_with
from fl_jax.privacy.secrecy import require_secret


def federated_averaging(
    loss_fn: LossFn,
    *,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation,
    plan: PrivacyPlan | None = None,
    cohort_size: float | None = None,
    clipping: Clipping | None = None,
    noise: Noise | None = None,
    secret: bytes | None = None,
    aggregator: Aggregator | None = None,
    has_aux: bool = False,
    proximal: float = 0.0,
    weighting: Literal["equal", "examples"] = "equal",
    mesh: Mesh | None = None,
    clients_per_chunk: int | None = None,
    freeze: Sequence[str] = (),
    local: Sequence[str] = (),
    correction: Correction | None = None,
    population: int | None = None,
    client_clip_norm: float | None = None,
    client_schedule: optax.Schedule | None = None,
) -> FederatedAveraging:
    """Builds the round: the server optimizer steps on (Σ_k w_k·clip(Δ_k) + noise) / S.

    Δ_k is client k's weights at the start of local training minus those at its end. Adding or
    removing one client moves the sum by at most `clipping.sensitivity`, whatever its data.

    Args:
      loss_fn: (params, batch, key) -> scalar. A layer is a leaf of `params`.
      client_optimizer: Started afresh for each client. Local gradient clipping is part of it.
      server_optimizer: Gets the mean update as its gradient, so `optax.sgd(1.0)` is FedAvg.
      plan: Gives `cohort_size`, `clipping` and `noise`, and the sampler and ε that go with them.
      cohort_size: The divisor S, whoever turned up.
      clipping: `GlobalClip`, `PerLayerClip`, `AdaptiveClip`, or a `Clipping` of your own.
      noise: `GaussianNoise`, `BLTNoise`, `BandedNoise` or `SkellamNoise`. It needs `clipping`.
      secret: Without a plan: the 32 bytes from which the noise comes, as for `PrivacyPlan`.
      aggregator: `TopK`, or a mechanism of your own around the sum. It leaves ε as it is.
      has_aux: `loss_fn` returns (loss, metrics), and the round sums those metrics.
      proximal: FedProx's μ: (μ/2)·‖θ − θ_server‖² joins the local loss.
      weighting: With "examples", the mean weighs each client by their number of examples, and needs
        no `cohort_size`. It cannot go with noise.
      mesh: The devices, by default all. If it has an axis named "clients", clients are dealt over
        that axis alone, and the weights keep their sharding over the others.
      clients_per_chunk: How many clients one device trains at once. It changes speed and memory,
        not the result. The default suits the hardware.
      freeze: Shell patterns of leaves' dotted names, such as "encoder.*". Those leaves get no
        gradient, clipping budget, noise or optimizer state: rules and optimizers see None there.
        They may be of any type.
      local: Patterns of the layers that stay with each client, and are never sent or noised. With
        `has_aux`, a metric that has the name of one is its new value. BatchNorm needs that.
      correction: `Scaffold()`, or a `Correction` of your own. It cannot go with noise.
      population: Without a plan: how many clients there are, which a correction needs.
      client_clip_norm: Clips each local gradient before a correction sees it. A clip in
        `client_optimizer` comes after.
      client_schedule: Scales every local step of round t, counted from 0, by its value at t. A
        schedule in `client_optimizer` counts a client's steps, and starts afresh in each round.
    """
    if plan is not None:
        if any(part is not None for part in (cohort_size, clipping, noise, secret)):
            raise ValueError("the plan sets cohort_size, clipping, noise and secret: give it alone")
        if population not in (None, plan.population):
            raise ValueError(f"the plan's population is {plan.population}, and not {population}")
        private_sum, population = private_sum_of(plan), plan.population
    elif cohort_size is None and weighting != "examples":
        raise TypeError("federated_averaging needs a `plan`, or else a `cohort_size`")
    else:
        cohort_size = 1 if cohort_size is None else cohort_size
        require_positive("cohort_size", cohort_size)
        private_sum = private_sum_with(cohort_size, clipping, noise)
    require_choice("weighting", weighting, ("equal", "examples"))
    is_private = private_sum.noise_multiplier > 0
    if weighting == "examples" and is_private:
        raise ValueError(
            "weighting by examples would let one client outweigh the noise, and void ε. Under "
            "noise, weigh by min(1, examples / cap): set `weight_cap`"
        )
    if weighting == "examples" and isinstance(private_sum.noise, SkellamNoise):
        raise ValueError("weighting by examples would overflow a modular sum: set `weight_cap`")
    if population is not None:
        require_count("population", population)
    if client_clip_norm is not None:
        require_positive("client_clip_norm", client_clip_norm)
    if correction is not None:
        _check_correction(correction, population, is_private)
    if secret is not None:
        require_secret(secret)
    if aggregator is not None and not isinstance(aggregator, Aggregator):
        raise TypeError("an aggregator needs the methods `init`, `encode` and `decode`")
    if client_schedule is not None and not callable(client_schedule):
        raise ValueError(
            "client_schedule must be a function of the round, as optax's schedules are"
        )
    require_positive("proximal", proximal, or_zero=True)
    if clients_per_chunk is not None:
        require_count("clients_per_chunk", clients_per_chunk)
    patterns = ((given,) if isinstance(given, str) else tuple(given) for given in (freeze, local))
    frozen, own = patterns
    algorithm = Algorithm(
        LocalTraining(
            loss_fn,
            client_optimizer,
            has_aux,
            proximal,
            frozen,
            own,
            correction,
            client_clip_norm,
            client_schedule,
        ),
        private_sum,
        ServerOptimizer(server_optimizer, is_private),
        None if aggregator is None else Codec(aggregator),
        weighting,
        population,
    )
    return FederatedAveraging(algorithm, Placement.over(mesh), clients_per_chunk, plan, secret)


def _check_correction(correction: Correction, population: int | None, is_private: bool) -> None:
    if not isinstance(correction, Correction):
        raise TypeError("correction must be `Scaffold()`, or have the methods of a `Correction`")
    if is_private:
        raise UsageError(
            f"{type(correction).__name__} sends the server a second sum, which the noise does not "
            "cover. Train without noise. With noise, `proximal`, `local` and `TopK` work."
        )
    if population is None:
        raise ValueError("a correction needs the number of clients: give a `plan` or `population`")


def central_training(
    loss_fn: LossFn,
    *,
    optimizer: optax.GradientTransformation,
    batches_per_step: int,
    has_aux: bool = False,
    mesh: Mesh | None = None,
    clients_per_chunk: int | None = None,
    freeze: Sequence[str] = (),
) -> FederatedAveraging:
    """Data-parallel training. A round is one step on the mean gradient of a cohort's batches."""
    keep_gradient = described(optax.chain(optax.trace(decay=1.0), optax.set_to_zero()), "gradient")
    training = LocalGradient(loss_fn, keep_gradient, has_aux, proximal=0.0, freeze=tuple(freeze))
    algorithm = Algorithm(
        training, private_sum_with(batches_per_step), ServerOptimizer(optimizer, False)
    )
    return FederatedAveraging(algorithm, Placement.over(mesh), clients_per_chunk)
