"""The data of one round's clients."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from fl_jax.privacy.sampling import CohortSampler


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["batches", "step_mask", "client_ids", "weights", "drawn_for"],
    meta_fields=["continues"],
    drop_fields=["drawn_by", "doubt"],
)
@dataclasses.dataclass(frozen=True)
class Cohort:
    """Every minibatch that some clients train on: a whole cohort, or one wave of a streamed one.

    Attributes:
      batches: A pytree with leaves [clients, steps, ...]. The loss gets one [client, step] of it.
      step_mask: bool [clients, steps]. A masked step changes nothing, whatever its batch holds.
        A client whose steps are all masked is padding.
      client_ids: 32-bit integers [clients], from which each client's randomness derives. The
        default is the client's position in the cohort.
      weights: [clients], clamped to [0, 1] and applied after clipping. The default is 1.
      continues: In a streamed round, the next wave holds further steps of these same clients.
      drawn_by: The sampler, if known, for the round to check against its plan.
      drawn_for: [clients]: the round that each was drawn for, if known. A round with noise refuses
        a number that it has had before.
      doubt: Why these clients may not be distinct people. A round with noise refuses them.
    """

    batches: PyTree
    step_mask: Any
    _: dataclasses.KW_ONLY
    client_ids: Any = None
    weights: Any = None
    continues: bool = False
    drawn_by: CohortSampler | None = dataclasses.field(default=None, repr=False, compare=False)
    drawn_for: Any = dataclasses.field(default=None, repr=False, compare=False)
    doubt: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def completed(self) -> Self:
        """Checks shapes, fills in the defaults and clamps the weights."""
        mask = jnp.asarray(self.step_mask, bool)
        if mask.ndim != 2:
            raise ValueError(f"step_mask must have the shape [clients, steps]; got {mask.shape}")
        for path, leaf in jax.tree.leaves_with_path(self.batches):
            if jnp.shape(leaf)[:2] != mask.shape:
                raise ValueError(
                    f"batches{jax.tree_util.keystr(path)} has the shape {jnp.shape(leaf)}, which "
                    f"must begin with step_mask's [clients, steps] = {mask.shape}"
                )
        clients = len(mask)
        ids = jnp.arange(clients) if self.client_ids is None else jnp.asarray(self.client_ids)
        weights = jnp.ones(clients) if self.weights is None else jnp.asarray(self.weights)
        for name, values in (("client_ids", ids), ("weights", weights)):
            if values.shape != (clients,):
                raise ValueError(f"{name} must have the shape ({clients},); got {values.shape}")
        if clients and not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"client_ids must be integers; got {ids.dtype}")
        weights = jnp.clip(jnp.nan_to_num(weights.astype("float32")), 0, 1)
        return dataclasses.replace(
            self, step_mask=mask, client_ids=ids.astype("uint32"), weights=weights
        )

    def padded(self, devices: int) -> Self:
        """Adds padding, so that every device gets the same number of clients, and none gets 0."""
        clients, steps = self.step_mask.shape
        extra = (max(-clients % devices, devices - clients), max(1 - steps, 0))
        if not any(extra):
            return self

        def pad(x: jax.Array) -> jax.Array:
            shape = [size + more for size, more in zip(x.shape, extra, strict=False)]
            room = jnp.zeros_like(x, shape=(*shape, *x.shape[2:]))
            return room.at[tuple(map(slice, x.shape[:2]))].set(x)

        return jax.tree.map(pad, self)
