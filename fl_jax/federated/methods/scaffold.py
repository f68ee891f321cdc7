"""SCAFFOLD (Karimireddy and others, arXiv:1910.06378)."""

import dataclasses

import jax
import optax
from jaxtyping import PyTree


@dataclasses.dataclass(frozen=True)
class Scaffold:
    """A `Correction` that keeps clients from drifting towards their own optima.

    Each client remembers its mean gradient cᵢ, and the server keeps the mean c of all those,
    weighed as the updates are. A local step takes g − cᵢ + c in place of its gradient g.

    The paper's option II is cᵢ − c + (x − y)/(Kη), after K steps of SGD at the rate η from x to y.
    That equals the mean of the K gradients, and in this form it suits any optimizer.
    """

    def init(self, weights: PyTree) -> PyTree:
        return optax.tree.zeros_like(weights)

    def init_client(self, weights: PyTree) -> PyTree:
        return optax.tree.zeros_like(weights)

    def correct(self, gradient: PyTree, overall: PyTree, own: PyTree) -> PyTree:
        return jax.tree.map(lambda g, c, c_i: g - c_i + c, gradient, overall, own)

    def finish(self, mean_gradient: PyTree, overall: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
        return optax.tree.sub(mean_gradient, own), mean_gradient

    def update(self, overall: PyTree, change: PyTree) -> PyTree:
        return optax.tree.add(overall, change)
