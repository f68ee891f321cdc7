"""The seam for a mechanism of a user's own, such as compression."""

import dataclasses
from typing import Any, Protocol, runtime_checkable

import jax
import optax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.errors import UsageError
from fl_jax.privacy.isolation import one_client_at_a_time, require_pure
from fl_jax.trees.carried import in_types_of
from fl_jax.trees.layers import byte_count
from fl_jax.trees.stacks import stack_like, unstack


@runtime_checkable
class Aggregator(Protocol):
    """Pure functions around the private sum, with a state that the round carries and checkpoints.

    A client's update is clipped, encoded, held within the bound again, and summed. The sum gets its
    noise and is decoded. Only `decode` changes the state, and it sees only the noisy mean, so ε
    holds for any pure functions.

    Two more methods are optional. With `init_client(weights)`, each client has a memory, of which
    that returns the first. `encode` then takes the memory as a fourth argument, and returns what it
    sends and the next memory. `bytes_sent(weights)` is the size of what one client sends.
    """

    def init(self, weights: PyTree, /) -> PyTree:
        """The state before the first round, as arrays whose shapes and types never change."""

    def encode(self, update: PyTree, state: PyTree, key: PRNGKeyArray, /, *memory: Any) -> PyTree:
        """On a client, with a key of its own: what it sends, in the shapes of `update`."""

    def decode(self, mean: PyTree, state: PyTree, key: PRNGKeyArray, /) -> tuple[PyTree, PyTree]:
        """On the server: what its optimizer gets, in the shapes of `mean`, and the next state."""


@dataclasses.dataclass(frozen=True)
class Codec:
    """Calls a user's aggregator with a leaf for each layer, and with one client at a time."""

    aggregator: Aggregator

    def init(self, weights: PyTree) -> PyTree:
        return self.aggregator.init(unstack(weights))

    def init_client(self, weights: PyTree) -> PyTree:
        init: Any = getattr(self.aggregator, "init_client", lambda _: None)
        return jax.tree.map(jax.numpy.asarray, init(unstack(weights)))

    def bytes_sent(self, weights: PyTree) -> int:
        count: Any = getattr(self.aggregator, "bytes_sent", byte_count)
        return int(count(jax.eval_shape(unstack, weights)))

    def encode(
        self, update: PyTree, state: PyTree, key: PRNGKeyArray, memory: PyTree
    ) -> tuple[PyTree, PyTree]:
        """What is sent, and the client's next memory."""
        sent, after = one_client_at_a_time(self._encode)(unstack(update), state, key, memory)
        return stack_like(update, sent), in_types_of(memory, after, "An aggregator's memory")

    def _encode(self, update: PyTree, state: PyTree, key: PRNGKeyArray, memory: PyTree) -> PyTree:
        encode: Any = self.aggregator.encode
        if hasattr(self.aggregator, "init_client"):
            return encode(update, state, key, memory)
        return encode(update, state, key), None

    def decode(self, mean: PyTree, state: PyTree, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        decoded, after = self.aggregator.decode(unstack(mean), state, key)
        gradient = optax.tree.cast_like(stack_like(mean, decoded), mean)
        return gradient, in_types_of(state, after, "An aggregator's state")

    def require_pure(self, weights: PyTree) -> None:
        """Refuses one that could carry data past the bound, or that would not fit a round."""
        name, aggregator = type(self.aggregator).__name__, self.aggregator
        weights, state = jax.eval_shape(lambda x: (unstack(x), self.init(x)), weights)
        arguments = (weights, state, jax.eval_shape(jax.random.key, 0))
        memory = require_pure(f"{name}.init_client", self.init_client, weights)
        encoded = require_pure(f"{name}.encode", self._encode, *arguments, memory)
        decoded = require_pure(f"{name}.decode", aggregator.decode, *arguments)
        if not _is_like(encoded, (weights, memory)):
            also = ", and then those of its memory" if hasattr(aggregator, "init_client") else ""
            raise UsageError(
                f"{name}.encode must return the structure and shapes of the update{also}."
            )
        if not _is_like(decoded, (weights, state)):
            raise UsageError(
                f"{name}.decode must return (mean, state), in the structures and shapes it gets."
            )


def _is_like(result: PyTree, pair: tuple[PyTree, PyTree]) -> bool:
    return isinstance(result, tuple | list) and _shapes(tuple(result)) == _shapes(pair)


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
