"""The seam for a mechanism of a user's own, such as compression."""

import dataclasses
from typing import Protocol, runtime_checkable

import jax
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.errors import UsageError
from fl_jax.privacy.isolation import one_client_at_a_time, require_pure
from fl_jax.trees.stacks import stack_like, unstack


@runtime_checkable
class Aggregator(Protocol):
    """Pure functions around the private sum, with a state that the round carries and checkpoints.

    A client's update is clipped, encoded, held within the bound again, and summed. The sum gets its
    noise and is decoded. Only `decode` changes the state, and it sees only the noisy mean, so ε
    holds for any pure functions. For the same reason there is no state for each client.
    """

    def init(self, weights: PyTree, /) -> PyTree:
        """The state before the first round, as arrays whose shapes and types never change."""

    def encode(self, update: PyTree, state: PyTree, key: PRNGKeyArray, /) -> PyTree:
        """On a client, with a key of its own: what it sends, in the shapes of `update`."""

    def decode(self, mean: PyTree, state: PyTree, key: PRNGKeyArray, /) -> tuple[PyTree, PyTree]:
        """On the server: what its optimizer gets, in the shapes of `mean`, and the next state."""


@dataclasses.dataclass(frozen=True)
class Codec:
    """Calls a user's aggregator with a leaf for each layer, and with one client at a time."""

    aggregator: Aggregator

    def init(self, weights: PyTree) -> PyTree:
        return self.aggregator.init(unstack(weights))

    def encode(self, update: PyTree, state: PyTree, key: PRNGKeyArray) -> PyTree:
        encode = one_client_at_a_time(self.aggregator.encode)
        return stack_like(update, encode(unstack(update), state, key))

    def decode(self, mean: PyTree, state: PyTree, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        decoded, after = self.aggregator.decode(unstack(mean), state, key)
        return optax.tree.cast_like((stack_like(mean, decoded), after), (mean, state))

    def require_pure(self, weights: PyTree) -> None:
        """Refuses one that could carry data past the bound, or that would not fit a round."""
        name, aggregator = type(self.aggregator).__name__, self.aggregator
        weights, state = jax.eval_shape(lambda x: (unstack(x), self.init(x)), weights)
        arguments = (weights, state, jax.eval_shape(jax.random.key, 0))
        encoded = require_pure(f"{name}.encode", aggregator.encode, *arguments)
        decoded = require_pure(f"{name}.decode", aggregator.decode, *arguments)
        if _shapes(encoded) != _shapes(weights):
            raise UsageError(f"{name}.encode must return the structure and shapes of the update.")
        is_pair = isinstance(decoded, tuple | list) and len(decoded) == 2
        if not is_pair or _shapes(tuple(decoded)) != _shapes((weights, state)):
            raise UsageError(
                f"{name}.decode must return (mean, state), in the structures and shapes it gets."
            )


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
