"""Rules that bound how far one client's update can move the cohort's sum."""

import dataclasses
import math
from typing import Literal, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PyTree

from fl_jax.errors import UsageError
from fl_jax.privacy.checks import require_choice, require_positive
from fl_jax.privacy.layers import layer_count, map_layers
from fl_jax.privacy.norms import global_norm, layer_norms, widen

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
        factor = _shrinkage(global_norm(update), self.bound)
        return jax.tree.map(lambda x: x * factor, widen(update))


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
        update = widen(update)
        layers, size = layer_count(update), optax.tree.size(update)
        too_long = global_norm(update) > self.bound

        def clip(layer: Array, length: Array) -> Array:
            share = layer.size / size if self.split == "dim" else 1 / layers
            bound = self.bound * math.sqrt(share)
            if self.rule == "cap":
                return layer * _shrinkage(length, bound)
            # A finite factor keeps a zero layer zero.
            to_bound = jnp.minimum(bound / jnp.where(length > 0, length, 1), _LARGEST_FACTOR)
            return layer * jnp.where(too_long, to_bound, 1)

        return map_layers(clip, update, layer_norms(update))


def enforce(clipping: Clipping | None, update: PyTree) -> tuple[PyTree, Bool[Array, ""]]:
    """Applies a rule without trusting it.

    Returns:
      An update of norm at most `clipping.sensitivity`, up to float32 rounding, and whether it is
      usable. It is zero and unusable if the rule's input or output holds NaN or infinity.
    """
    usable = jnp.isfinite(global_norm(update))
    if clipping is not None:
        clipped = clipping(update)
        if jax.tree.map(jnp.shape, clipped) != jax.tree.map(jnp.shape, update):
            raise UsageError("a clipping rule must return the structure and shapes that it gets")
        # In units of the bound, plain squares suffice: what underflows is far inside the bound,
        # and what overflows is refused.
        update = widen(clipped)
        excess = optax.tree.norm(optax.tree.scale(1 / clipping.sensitivity, update))
        usable &= jnp.isfinite(excess)
        update = optax.tree.scale(_shrinkage(excess, 1), update)
    return jax.tree.map(lambda x: jnp.where(usable, x, 0), update), usable


def _shrinkage(length: Array, bound: float) -> Array:
    return jnp.where(length > bound, bound / jnp.where(length > 0, length, 1), 1)
