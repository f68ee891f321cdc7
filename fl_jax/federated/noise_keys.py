"""Each round's key for the noise, which the host makes from the secret."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

from fl_jax.execution.placement import Placement
from fl_jax.federated.server import ServerState
from fl_jax.privacy.gaussian import GENERATOR
from fl_jax.privacy.private_sum import PrivateSum
from fl_jax.privacy.secrecy import derive, new_secret, require_shared
from fl_jax.privacy.seeds import VERSION_OF_DRAWS

_WORDS = jax.ShapeDtypeStruct((4,), np.uint32)


@dataclasses.dataclass(frozen=True)
class NoiseKeys:
    """A round that is taken again gets the same noise. Any other round gets its own."""

    private_sum: PrivateSum
    secret: bytes | None = dataclasses.field(repr=False)

    @classmethod
    def shared(cls, private_sum: PrivateSum, secret: bytes | None, placement: Placement) -> Self:
        """With `secret` or a new one, which every process must have."""
        if not private_sum.noise_multiplier:
            return cls(private_sum, None)
        secret = secret or new_secret()
        if placement.is_multi_process:
            require_shared(secret, "plan")
        return cls(private_sum, secret)

    @property
    def is_noisy(self) -> bool:
        return self.secret is not None

    def of_round(self, state: ServerState, key: PRNGKeyArray) -> PRNGKeyArray:
        """For the round that follows `state`. Whoever has it can subtract that round's noise."""
        if self.secret is None:
            return key
        context = (state.round, jax.random.key_data(key), state.first_weights)
        # `last_cohort` goes along so that, inside a user's jit, its check cannot be dropped.
        words = on_host(self._words, _WORDS, context, state.last_cohort)
        return jax.random.wrap_key_data(words, impl=GENERATOR)

    def _words(self, context: tuple[np.ndarray | None, ...], _: object) -> np.ndarray:
        assert self.secret is not None
        numbers = [None if x is None else x.tolist() for x in context]
        purpose = ("noise", VERSION_OF_DRAWS, self.private_sum.description)
        return _as_words(derive(self.secret, *purpose, *numbers))


def digest_of(params: PyTree, training_number: int) -> UInt32[Array, "4"]:
    """Of its floating-point leaves, and of which of a plan's trainings starts from them."""

    def digest(leaves: list[np.ndarray]) -> np.ndarray:
        found = hashlib.sha256(training_number.to_bytes(8))
        for leaf in leaves:
            found.update(leaf.tobytes())
        return _as_words(found.digest())

    floats = [x for x in jax.tree.leaves(params) if jax.dtypes.issubdtype(x.dtype, np.floating)]
    return on_host(digest, _WORDS, floats)


def on_host(
    function: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, *args: PyTree
) -> Array:
    """Calls a NumPy function now or, inside a user's `jit` or `scan`, whenever that runs."""

    def with_numpy(*args: PyTree) -> PyTree:
        return function(*jax.tree.map(np.asarray, args))

    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
        return jax.pure_callback(with_numpy, result, *args, vmap_method="sequential")
    return with_numpy(*args)


def _as_words(digest: bytes) -> np.ndarray:
    return np.frombuffer(digest, "<u4", count=4).astype(np.uint32)
