"""Rules that bound how far one client's update can move the cohort's sum."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal, Protocol, TypeGuard, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from fl_jax.checks import require_choice, require_positive
from fl_jax.errors import UsageError
from fl_jax.privacy.enforcement import Rescaling, shrinkage
from fl_jax.privacy.isolation import one_client_at_a_time
from fl_jax.trees.layers import layer_names, layer_sizes, matching, scale_layers
from fl_jax.trees.norms import layer_norms, norm, widen
from fl_jax.trees.stacks import stack_like, unstack

_LARGEST_FACTOR = 1e38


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
    def _factors(self, update: PyTree, norms: Float[Array, " layers"]) -> Float[Array, " layers"]:
        raise NotImplementedError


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


def encoded(rule: Clipping, update: PyTree) -> PyTree | Rescaling:
    """`rule(update)`, or only its factors if all that it does is to scale layers."""
    if is_built_in(rule):
        return Rescaling(functools.partial(rule._factors, update))
    plain = unstack(update)
    result = one_client_at_a_time(rule)(plain)
    if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, plain):
        raise UsageError("a clipping rule must return the structure and shapes that it gets")
    return stack_like(update, result)


def is_built_in(rule: Clipping) -> TypeGuard[_Scaling]:
    return type(rule) in (GlobalClip, PerLayerClip)
