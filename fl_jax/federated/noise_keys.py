"""Each round's key for the noise, which the host makes from the secret."""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

from fl_jax.execution.placement import Placement
from fl_jax.federated.guards import Marks
from fl_jax.federated.server import ServerState
from fl_jax.privacy.gaussian import GENERATOR
from fl_jax.privacy.private_sum import PrivateSum
from fl_jax.privacy.secrecy import DrawnSecret, check_value, derive, require_shared
from fl_jax.privacy.seeds import VERSION_OF_DRAWS
from fl_jax.privacy.served import Draw, Mark, ServedRounds, without_mechanism
from fl_jax.trees.jaxprs import is_tracing

_WORDS = jax.ShapeDtypeStruct((4,), np.uint32)
_KEY_AND_MARK = jax.ShapeDtypeStruct((2, 4), np.uint32)
# The counts that noiseless rounds have returned. By its fields, such a state may be a private one.
_WITHOUT_NOISE = weakref.WeakValueDictionary[int, Array]()


@dataclasses.dataclass(frozen=True)
class NoiseKeys:
    """A round that is taken again gets the same noise only if the user passed the secret.

    No noisy sum comes about without asking here, so this is where the plan's rounds are counted.
    """

    private_sum: PrivateSum
    secret: DrawnSecret | bytes | None = dataclasses.field(repr=False)
    served: ServedRounds | None = dataclasses.field(default=None, repr=False)
    is_multi_process: bool = False

    @classmethod
    def shared(
        cls,
        private_sum: PrivateSum,
        secret: DrawnSecret | bytes | None,
        served: ServedRounds | None,
        placement: Placement,
    ) -> Self:
        """With `secret` or a new one, which every process must have."""
        if not private_sum.noise_multiplier:
            return cls(private_sum, None)
        secret = secret or DrawnSecret()
        if placement.is_multi_process:
            require_shared(bytes(secret), "plan")
        return cls(private_sum, secret, served, placement.is_multi_process)

    @property
    def is_noisy(self) -> bool:
        return self.secret is not None

    @property
    def needs_the_sum(self) -> bool:
        """Whether this call is traced, and so may stand for many rounds that each need a key."""
        return self.is_noisy and is_tracing()

    def uncounted(self) -> Self:
        """To measure a round without taking it, so that the secret still repeats the training."""
        return dataclasses.replace(self, secret=self.secret and bytes(self.secret), served=None)

    def begun(self, state: ServerState, params: PyTree) -> ServerState:
        """`state` with `first_weights`. Its rounds cost nothing if they surely had no noise."""
        digest = digest_of(params)
        if self.served and id(state.round) in _WITHOUT_NOISE and not has_tracers(digest):
            self.served.counted.add((int(state.round), Mark(*digest.tolist()).receipt))
        return state._replace(first_weights=digest, last_cohort=state.round - 1)

    def note_result(self, state: ServerState) -> None:
        if not (self.is_noisy or has_tracers(state.round)):
            _WITHOUT_NOISE[id(state.round)] = state.round

    def of_round(self, state: ServerState, key: PRNGKeyArray) -> PRNGKeyArray:
        """For the round that follows `state`. Whoever has it can subtract that round's noise."""
        return self.serve(state, key)[1]

    def serve(
        self, state: ServerState, key: PRNGKeyArray, marks: Marks | None = None, sums: PyTree = None
    ) -> tuple[ServerState, PRNGKeyArray]:
        """`state` with the `Mark` of the round that follows it, and that round's key.

        The key never follows the values of `sums`. They only make JAX ask for a key whenever it
        computes them: in each call of a jitted function, and in each lane of a `vmap`.
        """
        if self.secret is None:
            mark = None if state.first_weights is None else without_mechanism(state.first_weights)
            return state._replace(first_weights=mark), key
        context = (state.round, jax.random.key_data(key), state.first_weights)
        draw = (marks.identities[:1], marks.numbers[:1]) if marks else ([], [])
        unread = []
        if self.needs_the_sum:
            # `iota` is traced even in a round without clients, so the key is never a constant.
            unread = [self._noting_derivatives(totals_of(sums)), jax.lax.iota("int32", 1)]
        words, mark = on_host(self._words, _KEY_AND_MARK, context, draw, state.last_cohort, unread)
        if state.first_weights is not None:
            state = state._replace(first_weights=mark)
        is_counted = isinstance(self.secret, DrawnSecret)
        if is_counted and self.is_multi_process and isinstance(words, np.ndarray):
            # Processes take different turns, and two noises on one sum would be two releases.
            words = multihost_utils.broadcast_one_to_all(words)
        return state, jax.random.wrap_key_data(words, impl=GENERATOR)

    def _words(
        self, context: tuple[Any, ...], draw: tuple[list, list], last_cohort: Any, _: object
    ) -> np.ndarray:
        secret, count = self.secret, int(context[0])
        assert secret is not None
        before = None if context[2] is None else Mark(*context[2].tolist())
        digest = before.digest if before else 0
        facts = (VERSION_OF_DRAWS, self.private_sum.description, count, context[1].tolist(), digest)
        turn = secret.turn(count) if isinstance(secret, DrawnSecret) else 0
        words = derive(bytes(secret), "noise", turn, *facts)
        # The processes of a job take different turns, and must leave one state.
        receipt = derive(bytes(secret), "receipt", 0 if self.is_multi_process else turn, *facts)
        mark = Mark(digest, receipt=int.from_bytes(receipt[:4]))
        if self.served is not None:
            identity, number = (int(x[0].flat[0]) if x and x[0].size else None for x in draw)
            cohort = Draw(None, count) if number is None else Draw(identity, number)
            given = check_value(words) if isinstance(secret, bytes) else None
            is_in_step = last_cohort is not None and int(last_cohort) <= cohort.number == count
            mechanism = self.served.note(count, cohort, before, mark.receipt, given, is_in_step)
            mark = mark._replace(mechanism=mechanism)
        return np.array([_as_words(words), mark], np.uint32)

    def _noting_derivatives(self, totals: list[Array]) -> list[Array]:
        """`stop_gradient`. A derivative that reaches these sums has passed the noise by."""
        served = self.served or ServedRounds()
        served.was_traced = True

        def noted(totals: tuple[list[Array]], slopes: PyTree) -> tuple[PyTree, PyTree]:
            served.was_differentiated = True
            return totals[0], slopes[0]

        unchanged = jax.custom_jvp(lambda totals: totals)
        unchanged.defjvp(noted)
        return jax.lax.stop_gradient(unchanged(totals))


def totals_of(sums: PyTree) -> list[Array]:
    """A few numbers that no device has before all have finished their clients."""
    return [jnp.sum(x) for x in jax.tree.leaves(sums)]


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

    if has_tracers(args):
        args = jax.lax.stop_gradient(args)
        return jax.pure_callback(with_numpy, result, *args, vmap_method="sequential")
    return with_numpy(*args)


def has_tracers(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _as_words(digest: bytes) -> np.ndarray:
    return np.frombuffer(digest, "<u4", count=4).astype(np.uint32)
