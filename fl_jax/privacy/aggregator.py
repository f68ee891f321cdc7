"""The seam for a mechanism of a user's own, such as compression."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.errors import UsageError

# Through these, what one client sends could depend on another client's data.
_SIDE_CHANNELS = ("_callback", "ffi_call", "Ref{", "custom_vmap", "custom_partitioning")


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


def require_pure(aggregator: Aggregator, weights: PyTree) -> None:
    """Refuses an aggregator that could carry data past the bound, or that would not fit a round."""
    name, key = type(aggregator).__name__, jax.random.key(0)
    state = jax.eval_shape(aggregator.init, weights)
    encoded = traced_alone(f"{name}.encode", aggregator.encode, weights, state, key)
    decoded = traced_alone(f"{name}.decode", aggregator.decode, weights, state, key)
    if _shapes(encoded) != _shapes(weights):
        raise UsageError(f"{name}.encode must return the structure and shapes of the update.")
    is_pair = isinstance(decoded, tuple | list) and len(decoded) == 2
    if not is_pair or _shapes(tuple(decoded)) != _shapes((weights, state)):
        raise UsageError(
            f"{name}.decode must return (mean, state), in the structures and shapes that it gets."
        )


def traced_alone(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """The shapes that a user's function returns. It is refused if it could mix clients."""
    try:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise UsageError(
            f"{name} uses the devices' axis, which would mix clients and void ε."
        ) from error
    if any(channel in str(program) for channel in _SIDE_CHANNELS):
        raise UsageError(
            f"{name} calls back to the host, writes to a reference, or has its own vmap. That "
            "could pass one client's update to others, and void ε. Write it as a pure function."
        )
    return shapes


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
