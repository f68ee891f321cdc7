"""What the server keeps, and its step from the noisy mean update to new weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters import partial_eval
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from fl_jax.errors import UsageError
from fl_jax.execution.client_store import ClientStore
from fl_jax.federated.metrics import Contribution, RoundMetrics
from fl_jax.privacy.private_sum import SumState
from fl_jax.trees.norms import widen


class ServerState(NamedTuple):
    """All that the server keeps between rounds. What a training has no use for is None.

    Attributes:
      params: The model's weights.
      round: The number of rounds taken.
      aggregator: The state of a user's `Aggregator`.
      remainder: For weights in half precision, what rounding has taken from them so far.
      privacy: An adapted bound, and the buffers of correlated noise, which must stay secret.
      first_weights: Under noise, a digest of the weights that the training began from. Trainings
        from different weights get different noise. Each round adds a mark, by which a plan knows
        whether it has counted the rounds behind this state, and whether they had its mechanism.
      last_cohort: Under noise, the number of the last cohort taken, so that none comes twice.
      correction: The state of a `Correction`, such as SCAFFOLD's c.
      clients: Each client's `Memory`, by its id. It stands for what lies on their own devices, so
        no ε covers it.
    """

    params: PyTree
    optimizer_state: optax.OptState
    round: Any
    aggregator: PyTree = None
    remainder: PyTree = None
    privacy: SumState = SumState()
    first_weights: Any = None
    last_cohort: Any = None
    correction: PyTree = None
    clients: ClientStore | None = None


# Every replica has the whole of these.
SENT_TO_CLIENTS = ("params", "aggregator", "correction")


@dataclasses.dataclass(frozen=True)
class ServerOptimizer:
    """An optax optimizer that steps in float32 at least, whatever the weights' type.

    Attributes:
      is_private: Only the noisy mean may reach the weights, and so the loss may not.
    """

    optimizer: optax.GradientTransformation
    is_private: bool

    def init(self, state: ServerState) -> ServerState:
        wide = widen(state.params)
        return state._replace(
            optimizer_state=self.optimizer.init(wide), remainder=_remainder(wide, state.params)
        )

    def step(
        self, state: ServerState, mean: PyTree, metrics: RoundMetrics, rate: dict[str, ArrayLike]
    ) -> ServerState:
        exact = widen(state.params)
        if state.remainder is not None:
            exact = jax.tree.map(_plus, exact, state.remainder)
        updates, after = self.updates(mean, state.optimizer_state, exact, metrics, **rate)
        exact = optax.apply_updates(exact, updates)
        weights = jax.tree.map(_rounded_like, exact, state.params)
        return state._replace(
            params=weights, optimizer_state=after, remainder=_remainder(exact, weights)
        )

    def updates(
        self,
        mean: PyTree,
        state: optax.OptState,
        weights: PyTree,
        metrics: RoundMetrics,
        **rate: ArrayLike,
    ) -> tuple[PyTree, optax.OptState]:
        """The optimizer's `update`, under optax's contract: it ignores keywords that it can spare.

        So it is offered all of them, and needs the loss if its results depend on it.
        """
        update = optax.with_extra_args_support(self.optimizer).update

        @functools.partial(jax.jit, inline=True)  # Traced once, for the question and for the call.
        def step(loss: jax.Array) -> tuple[PyTree, optax.OptState]:
            value_fn = jax.tree_util.Partial(_no_loss_function)  # It may be passed through a jit.
            return update(mean, state, weights, value=loss, grad=mean, value_fn=value_fn, **rate)

        jaxpr = step.trace(metrics.loss).jaxpr.jaxpr
        _, is_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        if not is_read[-1]:  # What `step` closes over may come first.
            return step(metrics.loss)
        if self.is_private:
            raise UsageError(
                "The server optimizer asks for the loss (`value`), which carries no noise and "
                "would void ε. Give it a schedule that is fixed beforehand, or train without noise."
            )
        # A round that nobody joined has no loss, and the 0 in its place would pass for the best.
        stepped = step(metrics.loss)
        standing_still = (optax.tree.zeros_like(stepped[0]), state)
        return optax.tree.where(metrics.steps > 0, stepped, standing_still)


class _Described(optax.GradientTransformationExtraArgs):
    made_from: object = None
    rate: float | None = None


def described(
    optimizer: optax.GradientTransformation, made_from: object
) -> optax.GradientTransformation:
    """Optimizers that are made from equal values share their programs."""
    result = _Described(*optax.with_extra_args_support(optimizer))
    result.made_from = made_from
    return result


def at_rate(
    make: Callable[[ArrayLike], optax.GradientTransformation], rate: float
) -> optax.GradientTransformation:
    """`make(rate)`, whose rate is an argument of a streamed round: a new one compiles nothing.

    `optax.inject_hyperparams` would put the rate into the state, and so into checkpoints.
    """

    def update(*arguments: PyTree, learning_rate: ArrayLike = rate, **unused: Any) -> PyTree:
        return make(learning_rate).update(*arguments)

    optimizer = _Described(make(rate).init, update)
    optimizer.made_from, optimizer.rate = make, rate
    return optimizer


class Rates(NamedTuple):
    """Keywords for each optimizer's `update`, if `at_rate` made it."""

    client: dict[str, ArrayLike]
    server: dict[str, ArrayLike]

    @classmethod
    def of(cls, *optimizers: optax.GradientTransformation) -> Self:
        rates = (x.rate if isinstance(x, _Described) else None for x in optimizers)
        return cls._make({} if x is None else {"learning_rate": np.float32(x)} for x in rates)


class RoundInputs(NamedTuple):
    """What a round gets besides its state and its clients.

    Attributes:
      reporting, mean_weight: As in a `Census`.
    """

    key: PRNGKeyArray
    noise_key: PRNGKeyArray
    rates: Rates
    reporting: ArrayLike | None = None
    mean_weight: ArrayLike = 1

    def reporting_of(self, total: Contribution) -> ArrayLike:
        return total.tally.clients if self.reporting is None else self.reporting


def _no_loss_function(*arguments: Any, **keywords: Any) -> NoReturn:
    raise UsageError(
        "The server optimizer asks for `value_fn`, as a line search does, but the server has no "
        "data to compute a loss on. Use it as the client optimizer, or take another."
    )


def _remainder(exact: PyTree, rounded: PyTree) -> PyTree:
    """exact − rounded, with None for the leaves that are not rounded, or for all."""

    def lost(x: jax.Array, y: jax.Array) -> jax.Array | None:
        return None if x.dtype == y.dtype else x - y.astype(x.dtype)

    remainder = jax.tree.map(lost, exact, rounded)
    return remainder if jax.tree.leaves(remainder) else None


def _rounded_like(exact: jax.Array, like: jax.Array) -> jax.Array:
    if exact.dtype == like.dtype:
        return exact
    # XLA may skip a cast down that is followed by a cast up, and the remainder would then be 0.
    exponent, mantissa = jnp.finfo(exact.dtype).nexp, jnp.finfo(like.dtype).nmant
    return jax.lax.reduce_precision(exact, exponent, mantissa).astype(like.dtype)


def _plus(x: jax.Array, remainder: jax.Array | None) -> jax.Array:
    return x if remainder is None else x + remainder
