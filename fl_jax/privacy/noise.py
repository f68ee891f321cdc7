"""The Gaussian mechanism."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.checks import require_positive
from fl_jax.trees.division import divided

# A CPU draws a multiple of this many values four times as fast as an odd number of them.
_VECTOR_FRIENDLY = 1024


@dataclasses.dataclass(frozen=True)
class GaussianNoise:
    """Adds N(0, (zC)²) to every coordinate of a cohort's sum.

    z is `multiplier` and C the clipping rule's sensitivity. The paper's σ_DP is z/S for a cohort
    size S.
    """

    multiplier: float

    def __post_init__(self) -> None:
        require_positive("the noise multiplier", self.multiplier, or_zero=True)

    def add_to(self, total: PyTree, sensitivity: float, key: PRNGKeyArray) -> PyTree:
        leaves, structure = jax.tree.flatten(total)
        # One draw for all leaves: a generator for each would dominate the compile time.
        ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
        noise = self.multiplier * sensitivity * _standard_normal(key, ends[-1])
        noisy = [
            leaf + noise[end - leaf.size : end].reshape(leaf.shape)
            for leaf, end in zip(leaves, ends, strict=True)
        ]
        return jax.tree.unflatten(structure, noisy)


def _standard_normal(key: PRNGKeyArray, count: int) -> Array:
    """At least `count` values. In a round, each device draws a part of them.

    JAX's generator makes each value from the key and the value's index alone, so a key gives the
    same noise on any number of devices. Its older mode, and its other generators, do not.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_threefry = jax.random.key_impl(key) == "threefry2x32"
    is_by_index = is_threefry and jax.config.values["jax_threefry_partitionable"]
    if mesh.empty or not (mesh.are_all_axes_auto and is_by_index):
        return jax.random.normal(key, (count,), "float32")
    even = count + -count % (mesh.size * _VECTOR_FRIENDLY)
    return divided(jax.random.normal(key, (even,), "float32"), mesh)


def is_accountable(noise: object) -> bool:
    """Whether it is this module's code that adds the noise. No other's ε is known."""
    adds = getattr(getattr(noise, "add_to", None), "__func__", None)
    return isinstance(noise, GaussianNoise) and adds is GaussianNoise.add_to


def require_accountable(noise: object) -> None:
    if not isinstance(noise, GaussianNoise):
        raise ValueError("there is no ε without noise: pass the round's GaussianNoise")
    if not is_accountable(noise):
        raise ValueError(
            f"{type(noise).__name__} replaces add_to, so its ε is unknown: only the noise that "
            "GaussianNoise itself adds is accounted"
        )
