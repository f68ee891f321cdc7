"""The server's step: from the noisy mean update to new weights."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from fl_jax.errors import UsageError
from fl_jax.federated.metrics import RoundMetrics
from fl_jax.privacy.private_sum import SumState
from fl_jax.trees.norms import widen


class ServerState(NamedTuple):
    """The model, the server optimizer's state, and the number of rounds taken.

    Under correlated noise, `optimizer_state` also holds its buffers, which must stay secret.

    Attributes:
      first_weights: Under noise, a digest of the weights that the training began from. Trainings
        from different weights get different noise.
      last_cohort: Under noise, the number of the last cohort taken, so that none comes twice.
    """

    params: PyTree
    optimizer_state: optax.OptState
    round: Any
    first_weights: Any = None
    last_cohort: Any = None


class Memory(NamedTuple):
    """All that the server keeps between rounds, but the weights.

    It travels as the state's `optimizer_state`. Where there is only the optimizer's, it is that.

    Attributes:
      aggregator: The state of a user's `Aggregator`.
      remainder: For weights in half precision, what rounding has taken from them so far.
    """

    optimizer: optax.OptState
    aggregator: PyTree = None
    remainder: PyTree = None
    private_sum: SumState = SumState()

    @classmethod
    def of(cls, state: ServerState) -> "Memory":
        kept = state.optimizer_state
        return kept if isinstance(kept, Memory) else Memory(kept)

    def packed(self) -> optax.OptState:
        has_more = self.aggregator is not None or jax.tree.leaves(self[1:])
        return self if has_more else self.optimizer


@dataclasses.dataclass(frozen=True)
class ServerOptimizer:
    """An optax optimizer that steps in float32 at least, whatever the weights' type.

    Attributes:
      is_private: Only the noisy mean may reach the weights, and so the loss may not.
    """

    optimizer: optax.GradientTransformation
    is_private: bool

    def init(self, weights: PyTree) -> Memory:
        wide = widen(weights)
        return Memory(self.optimizer.init(wide), remainder=_remainder(wide, weights))

    def step(
        self, weights: PyTree, memory: Memory, mean: PyTree, metrics: RoundMetrics, **keywords: Any
    ) -> tuple[PyTree, Memory]:
        exact = widen(weights)
        if memory.remainder is not None:
            exact = jax.tree.map(_plus, exact, memory.remainder)
        updates, state = self.updates(mean, memory.optimizer, exact, metrics, **keywords)
        exact = optax.apply_updates(exact, updates)
        weights = jax.tree.map(_rounded_like, exact, weights)
        return weights, memory._replace(optimizer=state, remainder=_remainder(exact, weights))

    def updates(
        self,
        mean: PyTree,
        state: optax.OptState,
        weights: PyTree,
        metrics: RoundMetrics,
        **keywords: Any,
    ) -> tuple[PyTree, optax.OptState]:
        """The optimizer's `update`. It is shown the round's loss only if it fails without."""
        optimizer = optax.with_extra_args_support(self.optimizer)
        try:
            return self.optimizer.update(mean, state, weights, **keywords)
        except (TypeError, ValueError) as error:
            failure = error
        try:
            stepped = optimizer.update(mean, state, weights, value=metrics.loss, grad=mean)
        except (TypeError, ValueError) as error:
            if "value_fn" not in str(error):
                raise failure from None
            raise UsageError(
                "The server optimizer asks for `value_fn`, as a line search does, but the server "
                "has no data to compute a loss on. Use it as the client optimizer, or take another."
            ) from error
        if self.is_private:
            raise UsageError(
                "The server optimizer asks for the loss (`value`), which carries no noise and "
                "would void ε. Give it a schedule that is fixed beforehand, or train without noise."
            )
        # A round that nobody joined has no loss, and the 0 in its place would pass for the best.
        standing_still = (optax.tree.zeros_like(stepped[0]), state)
        return optax.tree.where(metrics.steps > 0, stepped, standing_still)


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
