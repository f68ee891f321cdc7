"""Each round's key for the noise, which the host makes from the secret."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

from fl_jax.execution.placement import Placement
from fl_jax.federated.server import ServerState
from fl_jax.privacy.gaussian import GENERATOR
from fl_jax.privacy.private_sum import PrivateSum
from fl_jax.privacy.secrecy import DrawnSecret, derive, require_shared
from fl_jax.privacy.seeds import VERSION_OF_DRAWS

_WORDS = jax.ShapeDtypeStruct((4,), np.uint32)


@dataclasses.dataclass(frozen=True)
class NoiseKeys:
    """A round that is taken again gets the same noise only if the user passed the secret."""

    private_sum: PrivateSum
    secret: bytes | None = dataclasses.field(repr=False)
    drawn: DrawnSecret | None = dataclasses.field(default=None, repr=False)
    is_multi_process: bool = False

    @classmethod
    def shared(
        cls, private_sum: PrivateSum, secret: DrawnSecret | bytes | None, placement: Placement
    ) -> Self:
        """With `secret` or a new one, which every process must have."""
        if not private_sum.noise_multiplier:
            return cls(private_sum, None)
        secret = secret or DrawnSecret()
        value, drawn = (secret, None) if isinstance(secret, bytes) else (secret.secret, secret)
        if placement.is_multi_process:
            require_shared(value, "plan")
        return cls(private_sum, value, drawn, placement.is_multi_process)

    @property
    def is_noisy(self) -> bool:
        return self.secret is not None

    @property
    def needs_the_sum(self) -> bool:
        """Whether this call is traced, and so may stand for many rounds that each need a key."""
        with jax.core.eval_context():
            untraced = get_opaque_trace_state()
        return self.drawn is not None and get_opaque_trace_state() != untraced

    def uncounted(self) -> Self:
        """To measure a round without taking it, so that the secret still repeats the training."""
        return dataclasses.replace(self, drawn=None)

    def of_round(self, state: ServerState, key: PRNGKeyArray, sums: PyTree = None) -> PRNGKeyArray:
        """For the round that follows `state`. Whoever has it can subtract that round's noise.

        The key never follows the values of `sums`. They only make JAX ask for a key whenever it
        computes them: in each call of a jitted function, and in each lane of a `vmap`.
        """
        if self.secret is None:
            return key
        context = (state.round, jax.random.key_data(key), state.first_weights)
        # `last_cohort` goes along so that, inside a user's jit, its check cannot be dropped.
        unread = [state.last_cohort]
        if self.needs_the_sum:
            totals = [jnp.sum(x) for x in jax.tree.leaves(sums)]
            # `iota` is traced even in a round without clients, so the key is never a constant.
            unread += [jax.lax.stop_gradient(totals), jax.lax.iota("int32", 1)]
        words = on_host(self._words, _WORDS, context, unread)
        if self.drawn and self.is_multi_process and isinstance(words, np.ndarray):
            # Processes take different turns, and two noises on one sum would be two releases.
            words = multihost_utils.broadcast_one_to_all(words)
        return jax.random.wrap_key_data(words, impl=GENERATOR)

    def _words(self, context: tuple[Any, ...], _: object) -> np.ndarray:
        assert self.secret is not None
        numbers = [None if x is None else x.tolist() for x in context]
        turn = self.drawn.turn(int(context[0])) if self.drawn else 0
        purpose = ("noise", VERSION_OF_DRAWS, self.private_sum.description, turn)
        return _as_words(derive(self.secret, *purpose, *numbers))


def digest_of(params: PyTree) -> UInt32[Array, "4"]:
    """Of its floating-point leaves."""

    def digest(leaves: list[np.ndarray]) -> np.ndarray:
        found = hashlib.sha256()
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
