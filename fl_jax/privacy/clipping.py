"""How far one client can move the sum: the rules, and the bound that holds whatever they do."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol, TypeGuard, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from fl_jax.checks import require_choice, require_delta, require_positive
from fl_jax.errors import UsageError
from fl_jax.privacy.isolation import one_client_at_a_time
from fl_jax.trees.layers import layer_names, layer_sizes, matching, scale_layers
from fl_jax.trees.norms import SMALLEST_PLAIN_NORM, layer_norms, norm, widen
from fl_jax.trees.stacks import stack_like, unstack

_LARGEST_FACTOR = 1e38
# Far inside float32, so that neither the bound's square nor its noise is ever flushed to zero.
_LEAST_BOUND, _MOST_BOUND = 1e-12, 1e12
_CLIENTS_PER_COUNT_NOISE = 20
# An update that lost less than this share of its norm was only rounded.
_ROUNDING = 1e-4


@runtime_checkable
class Clipping(Protocol):
    """A function from one client's update to one update of norm at most `sensitivity`.

    The round calibrates its noise to `sensitivity` and enforces that bound on the rule's output,
    so a faulty rule costs accuracy, never privacy.
    """

    @property
    def sensitivity(self) -> float: ...

    def __call__(self, update: PyTree, /) -> PyTree: ...


@dataclasses.dataclass(frozen=True)
class _Scaling(abc.ABC):
    """A rule that multiplies each layer by a factor, which follows from the layers' norms."""

    bound: float

    def __post_init__(self) -> None:
        require_positive("the clipping bound", self.bound)

    @property
    def sensitivity(self) -> float:
        return self.bound

    def __call__(self, update: PyTree) -> PyTree:
        return scale_layers(self._factors(update, layer_norms(update)), widen(update))

    @abc.abstractmethod
    def _factors(
        self, update: PyTree, norms: Float[Array, " layers"]
    ) -> Float[Array, " layers"]: ...


@dataclasses.dataclass(frozen=True)
class GlobalClip(_Scaling):
    """Scales an update Δ by min(1, C/‖Δ‖), where C is `bound`.

    Examples:
      >>> GlobalClip(1.0)({"w": jnp.array([0.0, 4.0])})
      {'w': Array([0., 1.], dtype=float32)}
    """

    def _factors(self, update: PyTree, norms: Array) -> Array:
        return jnp.full_like(norms, shrinkage(norm(norms), self.bound))


@dataclasses.dataclass(frozen=True)
class PerLayerClip(_Scaling):
    """Gives each leaf h of an update its own bound C_h, with Σ C_h² = C².

    Attributes:
      bound: C.
      split: "uniform" is C_h = C/√H for H leaves; "dim" is C_h = C·√(d_h/Σd) for sizes d.
      rule: "rescale" leaves Δ alone if ‖Δ‖ ≤ C, and otherwise scales each non-zero leaf, up or
        down, to norm C_h. "cap" scales each leaf by min(1, C_h/‖Δ_h‖).
      budgets: {pattern: factor}, such as {"head.*": 2}. It multiplies the C_h of the leaves whose
        dotted names fit, and then all are scaled back to Σ C_h² = C². The last match counts.
        Budgets that come from the clients' data void ε.

    Examples:
      >>> PerLayerClip(2.0)([jnp.array(x) for x in (8.0, 0.5, -4.0, 0.0)])[:2]
      [Array(1., dtype=float32), Array(1., dtype=float32)]
    """

    split: Literal["uniform", "dim"] = "uniform"
    rule: Literal["rescale", "cap"] = "rescale"
    budgets: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("split", self.split, ("uniform", "dim"))
        require_choice("rule", self.rule, ("rescale", "cap"))
        object.__setattr__(self, "budgets", dict(self.budgets))  # The caller's may change.
        for pattern, factor in self.budgets.items():
            require_positive(f"the budget of {pattern}", factor)

    def layer_bounds(self, update: PyTree) -> np.ndarray:
        """Every C_h."""
        names = layer_names(update)
        given = {n: x for pattern, x in self.budgets.items() for n in matching(pattern, names)}
        shares = np.array([given.get(name, 1.0) for name in names], float)
        shares = shares / shares.max() * (layer_sizes(update) ** 0.5 if self.split == "dim" else 1)
        return self.bound * shares / np.linalg.norm(shares)

    def _factors(self, update: PyTree, norms: Array) -> Array:
        bounds = self.layer_bounds(update).astype(norms.dtype)
        if self.rule == "cap":
            return shrinkage(norms, bounds)
        # A finite factor keeps a zero layer zero.
        to_bound = jnp.minimum(bounds / jnp.where(norms > 0, norms, 1), _LARGEST_FACTOR)
        return jnp.where(norm(norms) > self.bound, to_bound, 1)


@dataclasses.dataclass(frozen=True)
class AdaptiveClip:
    """A bound that follows a quantile of the updates' norms (arXiv:2105.03871).

    Each client also tells whether its update was within the bound. That count gets noise too, and
    the updates a little more, so that the pair has the ε of z. This needs z < 2·`count_noise`.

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


@dataclasses.dataclass(frozen=True)
class Rescaling:
    """Stands for an update with each layer multiplied by a factor.

    The norm of that follows from the factors, which saves two passes over the update.

    Attributes:
      factors: From the norms of the update's layers to their factors.
    """

    factors: Callable[[Float[Array, " layers"]], Float[Array, " layers"]]


def encoded(rule: Clipping, update: PyTree, growth: float | Array) -> PyTree | Rescaling:
    """`rule(update)`, or only its factors if all that it does is to scale layers.

    The bound has grown by `growth`. The rule knows only the first, so it gets the update in units
    that make up for it.
    """
    if is_built_in(rule):
        return Rescaling(lambda norms: rule._factors(update, norms / growth))
    plain = unstack(optax.tree.scale(1 / growth, update))
    result = one_client_at_a_time(rule)(plain)
    if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, plain):
        raise UsageError("a clipping rule must return the structure and shapes that it gets")
    return optax.tree.scale(growth, stack_like(update, result))


def is_built_in(rule: Clipping) -> TypeGuard[_Scaling]:
    return type(rule) in (GlobalClip, PerLayerClip)


class Enforced(NamedTuple):
    """An update of norm at most the bound, up to float32 rounding.

    Attributes:
      usable: False, and the update zero, if it held NaN or infinity before or after encoding.
      length: The norm before encoding.
      was_beyond, was_shrunk: Whether it exceeded the bound before encoding, and after.
    """

    update: PyTree
    usable: Bool[Array, ""]
    length: Float[Array, ""]
    was_beyond: Bool[Array, ""]
    was_shrunk: Bool[Array, ""]


def enforce(update: PyTree, encoded: PyTree | Rescaling, bound: float | Array | None) -> Enforced:
    """`encoded`, which a mechanism made of `update`, scaled down if it is longer than `bound`."""
    update, norms = widen(update), layer_norms(update)
    length, kept = norm(norms), jnp.float32(1)
    if isinstance(encoded, Rescaling):
        factors = encoded.factors(norms)
        encoded_length = norm(factors * norms)
        if bound is not None:
            kept = shrinkage(encoded_length, bound)
        bounded = scale_layers(kept * factors, update)
    else:
        bounded, encoded_length = widen(encoded), length
        if bound is not None:
            # Plain squares suffice here: what underflows is far inside the bound, in these units,
            # and what overflows is refused.
            unit = 1 if isinstance(bound, float) and bound > SMALLEST_PLAIN_NORM else bound
            encoded_length = optax.tree.norm(optax.tree.scale(1 / unit, bounded))
            kept = shrinkage(encoded_length, bound / unit)
            bounded = optax.tree.scale(kept, bounded)
    usable = jnp.isfinite(length) & jnp.isfinite(encoded_length)
    bounded = jax.tree.map(lambda x: jnp.where(usable, x, 0), bounded)
    was_beyond = length > (jnp.inf if bound is None else bound)
    return Enforced(bounded, usable, length, was_beyond, kept < 1 - _ROUNDING)


def shrinkage(length: Array, bound: ArrayLike) -> Array:
    """min(1, bound / length), also for a length of zero."""
    return jnp.where(length > bound, bound / jnp.where(length > 0, length, 1), 1)
