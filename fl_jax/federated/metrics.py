"""What clients add to a round's sum, and what the round reports of it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from fl_jax.federated.client import LocalState
from fl_jax.privacy.clipping import Enforced
from fl_jax.privacy.private_sum import Received, Terms
from fl_jax.trees.axes import sum_leading_axis


class Tally(NamedTuple):
    """Sums over clients. One whose update is not finite counts in the first two alone.

    Attributes:
      votes: For adaptive clipping: ½ for each update within the bound, and −½ for each other.
    """

    clients: Array
    non_finite: Array
    clipped: Array
    steps: Array
    weight: Array
    votes: Array
    loss: Array
    update_norm: Array
    aux: PyTree

    @classmethod
    def of_client(cls, own: LocalState, clipped: Enforced, weight: Array) -> Self:
        is_real = own.steps > 0

        def if_counted(value: Array) -> Array:
            return jnp.where(is_real & clipped.usable, value, 0)

        return cls(
            clients=is_real.astype("int32"),
            non_finite=(is_real & ~clipped.usable).astype("int32"),
            clipped=if_counted((clipped.was_beyond | clipped.was_shrunk).astype("int32")),
            steps=if_counted(own.steps),
            weight=if_counted(weight),
            votes=if_counted(0.5 - clipped.was_beyond.astype("float32")),
            loss=if_counted(own.loss_sum),
            update_norm=if_counted(clipped.length.astype("float32")),
            aux=jax.tree.map(if_counted, own.aux_sum),
        )


class Contribution(NamedTuple):
    """Sums over one client or several.

    Attributes:
      update: Clipped, weighted, and encoded by the private sum.
      message: That of a `Correction`.
    """

    update: PyTree
    tally: Tally
    message: PyTree = None

    @classmethod
    def of_all(cls, by_device: Self | None, no_update: PyTree) -> Self:
        """`by_device` is None for a round that had no wave."""
        if by_device is not None:
            return sum_leading_axis(by_device)
        tally = Tally._make([jnp.int32(0)] * 4 + [jnp.float32(0)] * 4 + [None])
        return cls(no_update, tally)

    def scaled_to(self, cohort_size: float, drop_out: float) -> Self:
        """As if its weights added up to `cohort_size`."""
        tally = self.tally
        factor = cohort_size / jnp.where(tally.weight > 0, tally.weight, 1)
        voters = jnp.maximum(tally.clients - tally.non_finite, 1)
        votes = tally.votes * cohort_size * (1 - drop_out) / voters
        update = optax.tree.scale(factor, self.update)
        return self._replace(update=update, tally=tally._replace(votes=votes))

    def received(self, terms: Terms, reporting: ArrayLike) -> Received:
        return Received(self.update, self.tally.votes, terms, reporting)


class RoundMetrics(NamedTuple):
    """Measurements of one round. They carry no noise, so ε does not cover them.

    Attributes:
      loss: The mean loss over `steps`. It is NaN if no client's update was finite, and 0 if
        there was no client.
      steps: Real local steps.
      aux: The loss's own metrics, summed over `steps`. None without `has_aux`, and for a
        streamed round with no wave.
      clients: Clients with at least one real step.
      non_finite: Clients whose update held NaN or infinity. They added zero to the sum, and
        count in `clients` but in no other field.
      clipped: Clients whose update was longer than the clipping bound, before or after encoding.
      update_norm: The mean of ‖Δ‖ before clipping.
      bytes_sent: By all of `clients` to the server, as a float32.
    """

    loss: Array
    steps: Array
    aux: PyTree
    clients: Array
    non_finite: Array
    clipped: Array
    update_norm: Array
    bytes_sent: Array

    @classmethod
    def of(cls, tally: Tally, bytes_per_client: int) -> Self:
        has_diverged = (tally.non_finite > 0) & (tally.steps == 0)
        return cls(
            loss=jnp.where(has_diverged, jnp.nan, tally.loss / jnp.maximum(tally.steps, 1)),
            steps=tally.steps,
            aux=tally.aux,
            clients=tally.clients,
            non_finite=tally.non_finite,
            clipped=tally.clipped,
            update_norm=tally.update_norm / jnp.maximum(tally.clients - tally.non_finite, 1),
            bytes_sent=tally.clients * jnp.float32(bytes_per_client),
        )
