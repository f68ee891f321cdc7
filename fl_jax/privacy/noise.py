"""The Gaussian mechanism."""

import dataclasses

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.checks import require_positive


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
        noise = self.multiplier * sensitivity * jax.random.normal(key, (ends[-1],), "float32")
        noisy = [
            leaf + noise[end - leaf.size : end].reshape(leaf.shape)
            for leaf, end in zip(leaves, ends, strict=True)
        ]
        return jax.tree.unflatten(structure, noisy)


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
