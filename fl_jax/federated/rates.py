"""Learning rates that are arguments of the compiled round, so that a new one compiles nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from jaxtyping import ArrayLike, PyTree


class _AtRate(optax.GradientTransformationExtraArgs):
    rate: float


def at_rate(
    make: Callable[[ArrayLike], optax.GradientTransformation], rate: float
) -> optax.GradientTransformation:
    """`make(rate)`, with the same state. `optax.inject_hyperparams` would change what is stored."""

    def update(*arguments: PyTree, learning_rate: ArrayLike = rate, **unused: Any) -> PyTree:
        return make(learning_rate).update(*arguments)

    optimizer = _AtRate(make(rate).init, update)
    optimizer.rate = rate
    return optimizer


def rate_keywords(optimizer: optax.GradientTransformation) -> dict[str, ArrayLike]:
    """What to pass into a jitted function, and there to the optimizer's `update`."""
    return {"learning_rate": np.float32(optimizer.rate)} if isinstance(optimizer, _AtRate) else {}
