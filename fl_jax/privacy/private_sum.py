"""The part of a round on which ε rests: each update is clipped, and their sum gets noise."""

import abc
import dataclasses
import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from fl_jax.checks import require_positive
from fl_jax.privacy.aggregator import Codec
from fl_jax.privacy.clipping import AdaptiveClip, Clipping, Enforced, encoded, enforce, is_built_in
from fl_jax.privacy.isolation import require_pure
from fl_jax.privacy.noise import (
    Buffers,
    CorrelatedNoise,
    GaussianNoise,
    Noise,
    by_leaf,
    correlation_of,
    fits,
    noise_with,
    require_accountable,
)
from fl_jax.trees.layers import byte_count
from fl_jax.trees.stacks import unstack

# Saved states hold a checksum of this beside their buffers, so it stays if a class is renamed.
_NOISE_V1 = {
    "blt": "BLTNoise(multiplier={z}, decays={decays}, scales={scales})",
    "banded": "BandedNoise(multiplier={z}, coefficients={bands})",
}


class SumState(NamedTuple):
    """What it carries from round to round. With a fixed bound and independent noise, no arrays.

    Attributes:
      bound: The next round's, if it adapts.
      buffers: Of correlated noise. They give the noise away, so no client and no user's code gets
        them.
      noise_id: Tells the noise that filled them from another.
    """

    bound: Array | None = None
    buffers: Buffers = ()
    noise_id: Array | None = None

    def after(self, earlier: "SumState") -> "SumState":
        """This fresh state, with what it may take over from an earlier phase's.

        Another noise's buffers would make a mechanism whose ε is neither one's.
        """
        bound = self.bound if self.bound is None or earlier.bound is None else earlier.bound
        fresh, past = self.buffers, earlier.buffers
        if fresh and all(fits(x, fresh[0]) for x in past) and len(past) == len(fresh):
            leaves = jax.tree.leaves(by_leaf(past, fresh[0]))
            past = jax.tree.unflatten(jax.tree.structure(fresh), leaves)
            fresh = optax.tree.where(earlier.noise_id == self.noise_id, past, fresh)
        return SumState(bound, fresh, self.noise_id)


class Terms(NamedTuple):
    """What a round's clients must know of its sum.

    Attributes:
      bound: The clipping bound, if it adapts.
      signs: Of the rotation that all clients share under secure aggregation.
    """

    bound: Array | None = None
    signs: Array | None = None


class Received(NamedTuple):
    """What reaches the server.

    Attributes:
      votes: The sum of ½ for each update within the bound, and −½ for each beyond it.
      reporting: How many clients have added their share of the noise.
    """

    total: PyTree
    votes: ArrayLike = 0
    terms: Terms = Terms()
    reporting: ArrayLike = 0


@dataclasses.dataclass(frozen=True)
class PrivateSum(abc.ABC):
    """Clipping, and the protocol of a sum. The two kinds are `GaussianSum` and `ModularSum`.

    Either the clipping or the noise may be left out.

    Attributes:
      cohort_size: S, which divides the sum. It is public: how many clients turned up is not.
      drop_out: The share that is expected to send nothing: no vote, and no share of the noise.
      bound: C: how far one client can move the sum; at first, if it adapts. None is no limit.
    """

    cohort_size: float
    clipping: Clipping | None = None
    noise: Noise | None = None
    drop_out: float = 0.0
    bound: float | None = dataclasses.field(init=False, default=None)

    def __post_init__(self) -> None:
        # The bound and the multiplier are read here, once. If a user's object changed them later,
        # a wave of a new shape would be compiled with one bound and the noise with another.
        if self.clipping is not None:
            if not isinstance(self.clipping, Clipping):
                raise TypeError(
                    "clipping must be callable and have a `sensitivity`, as GlobalClip does"
                )
            bound = float(self.clipping.sensitivity)
            require_positive("the clipping rule's sensitivity", bound)
            object.__setattr__(self, "bound", bound)
        if self.noise is None:
            return
        if not isinstance(self.noise, Noise):
            raise TypeError(
                "noise must be a GaussianNoise, BLTNoise, BandedNoise, SkellamNoise or None; got "
                f"{self.noise!r}"
            )
        if self.clipping is None:
            raise ValueError("noise needs clipping, whose bound sets its scale: pass `clipping`")
        require_accountable(self.noise)
        own = noise_with(float(self.noise.multiplier), correlation_of(self.noise))
        object.__setattr__(self, "noise", own)
        if self._count_share >= 1:
            z = self.noise_multiplier
            raise ValueError(
                f"adaptive clipping with a noise multiplier of {z:.4g} needs a count_noise above "
                f"{z / 2:.4g}, and has {self._count_noise:.4g} (by default, cohort_size / 20): "
                "raise one of them"
            )

    @property
    def noise_multiplier(self) -> float:
        """z, by which the round is accounted."""
        return 0.0 if self.noise is None else self.noise.multiplier

    @property
    def description(self) -> str:
        """Sums that differ in this must not share their noise or their cohorts."""
        matrix = correlation_of(self.noise)
        numbers = map(float, (self.cohort_size, self.bound or 0, self.update_multiplier))
        bits = f", {matrix.bits}" if matrix.bits else ""
        return "({}, {}, {}, {}{})".format(*numbers, matrix.record_v1, bits)

    @property
    def update_multiplier(self) -> float:
        """The noise on the updates over the bound: z, and more if a count takes a share."""
        return self.noise_multiplier / math.sqrt(1 - self._count_share**2)

    @property
    def rule(self) -> Clipping | None:
        """`clipping`, or the rule whose bound it adapts."""
        return self._adaptive.rule if self._adaptive else self.clipping

    @property
    def client_part(self) -> object:
        """All that `clip`, `hold_within_bound` and `encode` read."""
        return self

    def require_pure_rule(self, weights: PyTree) -> None:
        """Refuses a user's rule through which one client's update could reach another's."""
        if self.rule is not None and not is_built_in(self.rule):
            require_pure(type(self.rule).__name__, self.rule, jax.eval_shape(unstack, weights))

    def bound_in(self, adapted_bound: Array | None) -> float | Array | None:
        return self.bound if adapted_bound is None else adapted_bound

    def hold_within_bound(self, update: PyTree, encoded: PyTree, adapted: Array | None) -> Enforced:
        """On a client: `encoded`, which an aggregator made of `update`."""
        return enforce(update, encoded, self.bound_in(adapted))

    def clip(self, update: PyTree, adapted_bound: Array | None) -> Enforced:
        """On a client. The result is within the bound, whatever the rule does."""
        if self.rule is None:
            return enforce(update, update, None)
        growth = 1.0 if adapted_bound is None else adapted_bound / (self.bound or 1)
        return enforce(update, encoded(self.rule, update, growth), self.bound_in(adapted_bound))

    def terms(self, state: SumState, weights: PyTree, key: PRNGKeyArray, number: Array) -> Terms:
        """For the round of that number."""
        return Terms(state.bound)

    @abc.abstractmethod
    def encode(self, update: PyTree, terms: Terms, key: PRNGKeyArray) -> PyTree:
        """On a client: its term of the sum, from a clipped update."""

    @abc.abstractmethod
    def zeros(self, weights: PyTree) -> PyTree:
        """The sum of no terms."""

    @abc.abstractmethod
    def decode(self, total: PyTree, terms: Terms, weights: PyTree) -> PyTree:
        """A sum of terms, in the shapes of the weights. This adds no noise."""

    @abc.abstractmethod
    def release(
        self, received: Received, weights: PyTree, state: SumState, key: PRNGKeyArray
    ) -> tuple[PyTree, SumState]:
        """On the server: the noisy mean update, and the next round's state."""

    @abc.abstractmethod
    def bytes_sent(self, weights: PyTree, codec: Codec | None) -> int:
        """The size of one term."""

    @property
    def fewest(self) -> int | None:
        """With fewer clients than this, a round has too little noise."""
        return None

    def unless_too_few(self, reporting: ArrayLike, after: PyTree, before: PyTree) -> PyTree:
        """Such a round releases nothing."""
        if self.fewest is None:
            return after
        return optax.tree.where(jnp.asarray(reporting) >= self.fewest, after, before)

    def inflation(self, weights: PyTree) -> float:
        """How far encoding takes the bound past C, and the noise with it."""
        return 1.0

    def init(self, weights: PyTree) -> SumState:
        bound = jnp.float32(self.bound) if self._adaptive else None
        if not isinstance(self.noise, CorrelatedNoise):
            return SumState(bound)
        matrix = self.noise.correlation
        record = _NOISE_V1[matrix.kind].format(
            z=self.noise_multiplier, decays=matrix.decays, scales=matrix.scales, bands=matrix.bands
        )
        noise_id = jnp.uint32(zlib.crc32(record.encode()))
        return SumState(bound, self.noise.empty_buffers((weights, bound)), noise_id)

    def require_whole(self, state: SumState) -> None:
        lacks_buffers = isinstance(self.noise, CorrelatedNoise) and state.noise_id is None
        if lacks_buffers or (self._adaptive and state.bound is None):
            raise ValueError(
                "this state lacks `privacy`, which holds the adapted bound and the noise's "
                "buffers. Save and restore the whole state, and change it with `_replace`"
            )

    def _mean(self, total: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x / self.cohort_size, total)

    @property
    def _adaptive(self) -> AdaptiveClip | None:
        return self.clipping if isinstance(self.clipping, AdaptiveClip) else None

    @property
    def _count_noise(self) -> float:
        return self._adaptive.noise_on_count(self.cohort_size) if self._adaptive else math.inf

    @property
    def _count_share(self) -> float:
        """Of what one client can move: the part that is its vote."""
        return self.noise_multiplier / (2 * self._count_noise)


class GaussianSum(PrivateSum):
    """The server adds the noise, if there is any: independent in each round, or correlated."""

    def encode(self, update: PyTree, terms: Terms, key: PRNGKeyArray) -> PyTree:
        return update

    def zeros(self, weights: PyTree) -> PyTree:
        return optax.tree.zeros_like(weights)

    def decode(self, total: PyTree, terms: Terms, weights: PyTree) -> PyTree:
        return total

    def bytes_sent(self, weights: PyTree, codec: Codec | None) -> int:
        return codec.bytes_sent(weights) if codec else byte_count(weights)

    def release(
        self, received: Received, weights: PyTree, state: SumState, key: PRNGKeyArray
    ) -> tuple[PyTree, SumState]:
        total, votes = received.total, received.votes
        if self._adaptive is None or state.bound is None:
            (total, _), buffers = self._noisy((total, None), self.bound, key, state.buffers)
            return self._mean(total), state._replace(buffers=buffers)
        # The votes become one more coordinate of the sum, scaled so that they get their own noise.
        # One client moves that longer vector by at most `reach`, so z accounts for it as a whole.
        reach = state.bound / math.sqrt(1 - self._count_share**2)
        scale = 2 * self._count_share * reach if self._count_share else jnp.float32(1)
        (total, scaled), buffers = self._noisy((total, scale * votes), reach, key, state.buffers)
        within_share = 0.5 + self._mean(scaled / scale) / (1 - self.drop_out)
        bound = self._adaptive.next_bound(state.bound, within_share)
        return self._mean(total), state._replace(bound=bound, buffers=buffers)

    def _noisy(
        self, total: PyTree, reach: float | Array | None, key: PRNGKeyArray, buffers: Buffers
    ) -> tuple[PyTree, Buffers]:
        if self.noise is None or reach is None:
            return total, buffers
        if isinstance(self.noise, CorrelatedNoise):
            return self.noise.add_to(total, reach, key, by_leaf(buffers, total))
        assert isinstance(self.noise, GaussianNoise)
        return self.noise.add_to(total, reach, key), buffers

    @property
    def client_part(self) -> object:
        """Runs that differ only in their noise share their clients' programs."""
        return self.clipping, self.bound
