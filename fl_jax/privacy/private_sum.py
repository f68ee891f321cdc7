"""The part of a round on which ε rests: each update is clipped, and their sum gets noise."""

import dataclasses
import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from fl_jax.checks import require_positive
from fl_jax.privacy.adaptive import AdaptiveClip
from fl_jax.privacy.clipping import Clipping, PerLayerClip, encoded, is_built_in
from fl_jax.privacy.enforcement import Enforced, Rescaling, enforce
from fl_jax.privacy.isolation import require_pure
from fl_jax.privacy.modular_sum import ModularSum, fewest_reporting
from fl_jax.privacy.noise import (
    Buffers,
    CorrelatedNoise,
    Noise,
    SkellamNoise,
    correlation_of,
    noise_with,
    require_accountable,
)
from fl_jax.trees.layers import value_count
from fl_jax.trees.stacks import unstack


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
        if [x.shape for x in earlier.buffers] != [x.shape for x in self.buffers]:
            return self._replace(bound=bound)
        is_same = earlier.noise_id == self.noise_id
        return SumState(
            bound, optax.tree.where(is_same, earlier.buffers, self.buffers), self.noise_id
        )


@dataclasses.dataclass(frozen=True)
class PrivateSum:
    """Either step may be left out.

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
        if self._adaptive and isinstance(own, SkellamNoise):
            raise ValueError(
                "the integers of Skellam noise are scaled to one bound: clip to a fixed one, or "
                "adapt it under Gaussian noise"
            )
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
        numbers = (self.cohort_size, self.bound or 0, self.update_multiplier)
        kind = correlation_of(self.noise)
        return repr((*map(float, numbers), kind, *filter(None, [kind.bits])))

    @property
    def update_multiplier(self) -> float:
        """The noise on the updates over the bound: z, and more if a count takes a share."""
        return self.noise_multiplier / math.sqrt(1 - self._count_share**2)

    @property
    def fewest(self) -> int | None:
        """With fewer clients than this, their shares of the noise add up to too little."""
        if not (self.drop_out and self.noise_multiplier and isinstance(self.noise, SkellamNoise)):
            return None
        return fewest_reporting(int(self.cohort_size), self.drop_out)

    def modular_sum(self, weights: PyTree) -> ModularSum | None:
        """Under secure aggregation: how updates like these become integers, and get their noise."""
        if not (isinstance(self.noise, SkellamNoise) and self.bound):
            return None
        size = value_count(weights)
        return ModularSum(self.noise, self.bound, self.cohort_size, self.fewest, size)

    def inflation(self, weights: PyTree) -> float:
        """How far rounding to integers takes the bound past C, and the noise with it."""
        return modular_sum.inflation if (modular_sum := self.modular_sum(weights)) else 1.0

    def init(self, weights: PyTree) -> SumState:
        bound = jnp.float32(self.bound) if self._adaptive else None
        if not isinstance(self.noise, CorrelatedNoise):
            return SumState(bound)
        noise_id = jnp.uint32(zlib.crc32(repr(self.noise).encode()))
        return SumState(bound, self.noise.empty_buffers((weights, bound)), noise_id)

    def require_whole(self, state: SumState) -> None:
        lacks_buffers = isinstance(self.noise, CorrelatedNoise) and state.noise_id is None
        if lacks_buffers or (self._adaptive and state.bound is None):
            raise ValueError(
                "this state lacks `privacy`, which holds the adapted bound and the noise's "
                "buffers. Save and restore the whole state, and change it with `_replace`"
            )

    def require_pure_rule(self, weights: PyTree) -> None:
        """Refuses a user's rule through which one client's update could reach another's."""
        if self._rule is not None and not is_built_in(self._rule):
            require_pure(type(self._rule).__name__, self._rule, jax.eval_shape(unstack, weights))

    def bound_in(self, adapted_bound: Array | None) -> float | Array | None:
        return self.bound if adapted_bound is None else adapted_bound

    def hold_within_bound(self, update: PyTree, encoded: PyTree, adapted: Array | None) -> Enforced:
        """On a client: `encoded`, which an aggregator made of `update`."""
        return enforce(update, encoded, self.bound_in(adapted))

    def clip(self, update: PyTree, adapted_bound: Array | None) -> Enforced:
        """On a client. The result is within the bound, whatever the rule does."""
        if self._rule is None:
            return enforce(update, update, None)
        if adapted_bound is None:
            return enforce(update, encoded(self._rule, update), self.bound)
        # The rule knows only the first bound, so it gets the update in units that make up for it.
        growth = adapted_bound / (self.bound or 1)
        shrunk = encoded(self._rule, optax.tree.scale(1 / growth, update))
        if isinstance(shrunk, Rescaling):
            factors = Rescaling(lambda norms: shrunk.factors(norms / growth))
            return enforce(update, factors, adapted_bound)
        return enforce(update, optax.tree.scale(growth, shrunk), adapted_bound)

    def release(
        self, total: PyTree, votes: ArrayLike, state: SumState, key: PRNGKeyArray
    ) -> tuple[PyTree, SumState]:
        """On the server: the noisy mean update, and the next round's state.

        A modular sum has its noise already.

        Args:
          votes: The sum of ½ for each update within the bound, and −½ for each beyond it.
        """
        if self._adaptive is None or state.bound is None:
            total, buffers = self._noisy(total, self.bound, key, state.buffers)
            return self._mean(total), state._replace(buffers=buffers)
        # The votes become one more coordinate of the sum, scaled so that they get their own noise.
        # One client moves that longer vector by at most `reach`, so z accounts for it as a whole.
        reach = state.bound / math.sqrt(1 - self._count_share**2)
        scale = 2 * self._count_share * reach if self._count_share else jnp.float32(1)
        (total, scaled), buffers = self._noisy((total, scale * votes), reach, key, state.buffers)
        within_share = 0.5 + self._mean(scaled / scale) / (1 - self.drop_out)
        bound = self._adaptive.next_bound(state.bound, within_share)
        return self._mean(total), state._replace(bound=bound, buffers=buffers)

    def layer_bounds(self, weights: PyTree) -> np.ndarray | None:
        """For the diagnostics: each layer's own part of `bound`, if it has one."""
        return self._rule.layer_bounds(weights) if isinstance(self._rule, PerLayerClip) else None

    def _noisy(
        self, total: PyTree, reach: float | Array | None, key: PRNGKeyArray, buffers: Buffers
    ) -> tuple[PyTree, Buffers]:
        if self.noise is None or reach is None or isinstance(self.noise, SkellamNoise):
            return total, buffers
        if isinstance(self.noise, CorrelatedNoise):
            return self.noise.add_to(total, reach, key, buffers)
        return self.noise.add_to(total, reach, key), buffers

    def _mean(self, total: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x / self.cohort_size, total)

    @property
    def _adaptive(self) -> AdaptiveClip | None:
        return self.clipping if isinstance(self.clipping, AdaptiveClip) else None

    @property
    def _rule(self) -> Clipping | None:
        return self._adaptive.rule if self._adaptive else self.clipping

    @property
    def _count_noise(self) -> float:
        return self._adaptive.noise_on_count(self.cohort_size) if self._adaptive else math.inf

    @property
    def _count_share(self) -> float:
        """Of what one client can move: the part that is its vote."""
        return self.noise_multiplier / (2 * self._count_noise)
