"""What becomes of the clients' updates on their way to the server's optimizer."""

import dataclasses
from typing import Protocol

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.checks import require_positive
from fl_jax.privacy.clipping import Clipping, PerLayerClip, encoded
from fl_jax.privacy.enforcement import Rescaling
from fl_jax.privacy.noise import GaussianNoise, is_accountable


class Aggregator(Protocol):
    """A mechanism: pure functions over a state that the round carries from round to round.

    The round holds whatever `encode` returns within `bound`, and sums that over the clients.
    """

    @property
    def bound(self) -> float | None:
        """C: how far one client can move the sum. None is no limit."""

    @property
    def noise_multiplier(self) -> float:
        """z: the standard deviation of the noise on the sum, over C."""

    def init(self, weights: PyTree) -> PyTree:
        """The state before the first round; None if it needs none."""

    def encode(self, update: PyTree, state: PyTree, key: PRNGKeyArray) -> PyTree | Rescaling:
        """On a client: its term of the sum."""

    def release(self, total: PyTree, state: PyTree, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """On the server: the sum as the optimizer may see it, and the next round's state."""

    def layer_bounds(self, weights: PyTree) -> np.ndarray | None:
        """For the diagnostics: each layer's own part of the bound, if it has one."""


@dataclasses.dataclass(frozen=True)
class GaussianSum:
    """Clips each update, and adds independent noise to the sum. Either step may be left out."""

    clipping: Clipping | None = None
    noise: GaussianNoise | None = None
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
        if not isinstance(self.noise, GaussianNoise):
            raise TypeError(f"noise must be GaussianNoise(multiplier) or None; got {self.noise!r}")
        if self.clipping is None:
            raise ValueError("noise needs clipping, whose bound sets its scale: pass `clipping`")
        if is_accountable(self.noise):
            object.__setattr__(self, "noise", GaussianNoise(float(self.noise.multiplier)))

    @property
    def noise_multiplier(self) -> float:
        return 0.0 if self.noise is None else self.noise.multiplier

    def init(self, weights: PyTree) -> None:
        return None

    def encode(self, update: PyTree, state: None, key: PRNGKeyArray) -> PyTree | Rescaling:
        return update if self.clipping is None else encoded(self.clipping, update)

    def release(self, total: PyTree, state: None, key: PRNGKeyArray) -> tuple[PyTree, None]:
        if self.noise is not None and self.bound is not None:
            total = self.noise.add_to(total, self.bound, key)
        return total, state

    def layer_bounds(self, weights: PyTree) -> np.ndarray | None:
        if isinstance(self.clipping, PerLayerClip):
            return self.clipping.layer_bounds(weights)
        return None
