"""The seam for a method that corrects each local step, such as SCAFFOLD."""

from typing import Protocol, runtime_checkable

import optax
from jaxtyping import ArrayLike, PyTree

from fl_jax.trees.carried import in_types_of


@runtime_checkable
class Correction(Protocol):
    """Pure functions with a state on the server, and a memory on each client.

    Clients send the server a message besides their update. That is neither clipped nor noised, so
    a round with noise refuses a correction. All trees hold only the layers that the server trains.
    """

    def init(self, weights: PyTree, /) -> PyTree:
        """The server's state before the first round. Every client of a round is sent it."""

    def init_client(self, weights: PyTree, /) -> PyTree:
        """The memory of a client who has never trained."""

    def correct(self, gradient: PyTree, state: PyTree, memory: PyTree, /) -> PyTree:
        """In each local step: what the client's optimizer gets in place of the gradient."""

    def finish(
        self, mean_gradient: PyTree, state: PyTree, memory: PyTree, /
    ) -> tuple[PyTree, PyTree]:
        """After the last step, given the mean of the plain gradients: (message, next memory)."""

    def update(self, state: PyTree, messages: PyTree, /) -> PyTree:
        """On the server: its next state, from the messages' weighted mean over the population."""


def after_messages(
    correction: Correction, state: PyTree, messages: PyTree, population_weight: ArrayLike
) -> PyTree:
    """Its next state. Messages are weighed as updates are, or it would undo the weights."""
    if messages is None:
        return state
    mean = optax.tree.scale(1 / population_weight, messages)
    return in_types_of(state, correction.update(state, mean), "A correction's state")
