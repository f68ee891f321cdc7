"""Rules that bound how far one client's update can move the cohort's sum."""

import dataclasses
import math
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

from fl_jax.errors import UsageError
from fl_jax.privacy.checks import require_choice, require_positive
from fl_jax.privacy.layers import layer_count, map_layers
from fl_jax.privacy.norms import SMALLEST_PLAIN_NORM, combined, layer_norms, widen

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
class GlobalClip:
    """Scales an update Δ by min(1, C/‖Δ‖), where C is `bound`.

    >>> GlobalClip(1.0)({"w": jnp.array([0.0, 4.0])})
    {'w': Array([0., 1.], dtype=float32)}
    """

    bound: float

    def __post_init__(self) -> None:
        require_positive("the clipping bound", self.bound)

    @property
    def sensitivity(self) -> float:
        return self.bound

    def __call__(self, update: PyTree) -> PyTree:
        return self._apply(widen(update), layer_norms(update))

    def _apply(self, update: PyTree, norms: PyTree) -> PyTree:
        return optax.tree.scale(_shrinkage(combined(norms), self.bound), update)


@dataclasses.dataclass(frozen=True)
class PerLayerClip:
    """Gives each leaf h of an update its own bound C_h, with Σ C_h² = C².

    Attributes:
      bound: C.
      split: "uniform" is C_h = C/√H for H leaves; "dim" is C_h = C·√(d_h/Σd) for sizes d.
      rule: "rescale" leaves Δ alone if ‖Δ‖ ≤ C, and otherwise scales each non-zero leaf, up or
        down, to norm C_h. "cap" scales each leaf by min(1, C_h/‖Δ_h‖).

    >>> PerLayerClip(2.0)([jnp.array(x) for x in (8.0, 0.5, -4.0, 0.0)])[:2]
    [Array(1., dtype=float32), Array(1., dtype=float32)]
    """

    bound: float
    split: Literal["uniform", "dim"] = "uniform"
    rule: Literal["rescale", "cap"] = "rescale"

    def __post_init__(self) -> None:
        require_positive("the clipping bound", self.bound)
        require_choice("split", self.split, ("uniform", "dim"))
        require_choice("rule", self.rule, ("rescale", "cap"))

    @property
    def sensitivity(self) -> float:
        return self.bound

    def __call__(self, update: PyTree) -> PyTree:
        return self._apply(widen(update), layer_norms(update))

    def _apply(self, update: PyTree, norms: PyTree) -> PyTree:
        layers, size = layer_count(update), optax.tree.size(update)
        too_long = combined(norms) > self.bound

        def clip(layer: Array, length: Array) -> Array:
            share = layer.size / size if self.split == "dim" else 1 / layers
            bound = self.bound * math.sqrt(share)
            if self.rule == "cap":
                return layer * _shrinkage(length, bound)
            # A finite factor keeps a zero layer zero.
            to_bound = jnp.minimum(bound / jnp.where(length > 0, length, 1), _LARGEST_FACTOR)
            return layer * jnp.where(too_long, to_bound, 1)

        return map_layers(clip, update, norms)


class Enforced(NamedTuple):
    """An update of norm at most the rule's sensitivity, up to float32 rounding.

    Attributes:
      usable: False, and the update zero, if the rule's input or output held NaN or infinity.
      length: The norm before clipping.
    """

    update: PyTree
    usable: Bool[Array, ""]
    length: Float[Array, ""]


def enforce(clipping: Clipping | None, update: PyTree) -> Enforced:
    """Applies a rule without trusting it."""
    update, norms = widen(update), layer_norms(update)
    usable = jnp.isfinite(length := combined(norms))
    if clipping is not None:
        # The compiler does not merge two conditionals, so the built-in rules are handed the norms.
        if type(clipping) is GlobalClip or type(clipping) is PerLayerClip:
            clipped = clipping._apply(update, norms)
        else:
            clipped = widen(clipping(update))
        if jax.tree.map(jnp.shape, clipped) != jax.tree.map(jnp.shape, update):
            raise UsageError("a clipping rule must return the structure and shapes that it gets")
        # Plain squares suffice here: what underflows is far inside the bound, in these units, and
        # what overflows is refused.
        unit = 1 if clipping.sensitivity > SMALLEST_PLAIN_NORM else clipping.sensitivity
        found = optax.tree.norm(optax.tree.scale(1 / unit, clipped))
        usable &= jnp.isfinite(found)
        update = optax.tree.scale(_shrinkage(found, clipping.sensitivity / unit), clipped)
    return Enforced(jax.tree.map(lambda x: jnp.where(usable, x, 0), update), usable, length)


def _shrinkage(length: Array, bound: float) -> Array:
    return jnp.where(length > bound, bound / jnp.where(length > 0, length, 1), 1)
