"""What a round reports."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


class Tally(NamedTuple):
    """Sums over clients, from which a round's metrics come."""

    clients: Array
    non_finite: Array
    clipped: Array
    steps: Array
    loss: Array
    update_norm: Array
    aux: PyTree

    @classmethod
    def zero(cls, aux: PyTree = None) -> Self:
        """The tally of no clients. `aux` has the shapes and types of the loss's metrics."""
        return cls(
            clients=jnp.int32(0),
            non_finite=jnp.int32(0),
            clipped=jnp.int32(0),
            steps=jnp.int32(0),
            loss=jnp.float32(0),
            update_norm=jnp.float32(0),
            aux=jax.tree.map(jnp.zeros_like, aux),
        )


class RoundMetrics(NamedTuple):
    """Measurements of one round. They carry no noise, so ε does not cover them.

    Attributes:
      loss: The mean loss over `steps`, or 0 if there were none.
      steps: Real local steps.
      aux: The loss's own metrics, summed over `steps`. None without `has_aux`, and for a
        streamed round with no wave.
      clients: Clients with at least one real step.
      non_finite: Clients whose update held NaN or infinity. They added zero to the sum, and
        count in `clients` but in no other field.
      clipped: Clients whose update was longer than the clipping bound.
      update_norm: The mean of ‖Δ‖ before clipping.
    """

    loss: Array
    steps: Array
    aux: PyTree
    clients: Array
    non_finite: Array
    clipped: Array
    update_norm: Array

    @classmethod
    def of(cls, tally: Tally | None) -> Self:
        if tally is None:
            tally = Tally.zero()
        return cls(
            loss=tally.loss / jnp.maximum(tally.steps, 1),
            steps=tally.steps,
            aux=tally.aux,
            clients=tally.clients,
            non_finite=tally.non_finite,
            clipped=tally.clipped,
            update_norm=tally.update_norm / jnp.maximum(tally.clients - tally.non_finite, 1),
        )


def votes(metrics: RoundMetrics) -> Array:
    """For adaptive clipping: ½ for each finite update within the bound, and −½ for each other."""
    return (metrics.clients - metrics.non_finite) / 2 - metrics.clipped
