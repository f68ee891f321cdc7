"""A clipping bound that follows a quantile of the updates' norms (arXiv:2105.03871)."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from fl_jax.checks import require_delta, require_positive
from fl_jax.privacy.clipping import Clipping, GlobalClip

# Far inside float32, so that neither the bound's square nor its noise is ever flushed to zero.
_LEAST_BOUND, _MOST_BOUND = 1e-12, 1e12
_CLIENTS_PER_COUNT_NOISE = 20


@dataclasses.dataclass(frozen=True)
class AdaptiveClip:
    """Each client also tells whether its update was within the bound, and the bound follows.

    That count gets noise too, and the updates get a little more, so that the pair has the ε of the
    noise's multiplier z. This needs z < 2·`count_noise`.

    Attributes:
      initial: The first bound, for global clipping. Or a rule, such as `PerLayerClip(0.1)`, whose
        bound is the first, and whose budgets keep their shares.
      quantile: The share of updates that should be within the bound.
      rate: η. A round multiplies the bound by exp(−η·(that share − `quantile`)).
      count_noise: The standard deviation of the noise on the count. The default is S/20.
    """

    initial: float | Clipping = 0.1
    quantile: float = 0.5
    rate: float = 0.2
    count_noise: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.initial, AdaptiveClip) or not isinstance(self.rule, Clipping):
            raise TypeError("initial must be a bound, or a clipping rule with a fixed one")
        require_delta("quantile", self.quantile)
        require_positive("rate", self.rate)
        if self.count_noise is not None:
            require_positive("count_noise", self.count_noise)

    @property
    def rule(self) -> Clipping:
        """The first round's."""
        return self.initial if callable(self.initial) else GlobalClip(self.initial)

    @property
    def sensitivity(self) -> float:
        return self.rule.sensitivity

    def __call__(self, update: PyTree) -> PyTree:
        return self.rule(update)

    def noise_on_count(self, cohort_size: float) -> float:
        return self.count_noise or cohort_size / _CLIENTS_PER_COUNT_NOISE

    def next_bound(self, bound: Array, within_share: Array) -> Array:
        moved = bound * jnp.exp(-self.rate * (within_share - self.quantile))
        return jnp.clip(moved, _LEAST_BOUND, _MOST_BOUND).astype(bound.dtype)
