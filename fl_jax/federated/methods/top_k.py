"""Top-k compression with error feedback (Stich, Cordonnier and Jaggi, arXiv:1809.07599)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import PRNGKeyArray, PyTree

_VALUE_BYTES = _INDEX_BYTES = 4


@dataclasses.dataclass(frozen=True)
class TopK:
    """An `Aggregator` under which a client sends only the largest entries of its update.

    Attributes:
      share: Of the entries of all layers together. At least one is sent.
      error_feedback: The client remembers the rest, and adds it to its next update.
    """

    share: float = 0.01
    error_feedback: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise ValueError(f"share must be above 0 and at most 1; got {self.share}")

    def init(self, weights: PyTree) -> None:
        return None

    def init_client(self, weights: PyTree) -> PyTree:
        return optax.tree.zeros_like(weights) if self.error_feedback else None

    def encode(
        self, update: PyTree, state: None, key: PRNGKeyArray, unsent: PyTree
    ) -> tuple[PyTree, PyTree]:
        owed, as_tree = ravel_pytree(update if unsent is None else optax.tree.add(update, unsent))
        _, largest = jax.lax.top_k(jnp.abs(owed), self._count(update))
        sent = jnp.zeros_like(owed).at[largest].set(owed[largest])
        return as_tree(sent), None if unsent is None else as_tree(owed - sent)

    def decode(self, mean: PyTree, state: None, key: PRNGKeyArray) -> tuple[PyTree, None]:
        return mean, None

    def bytes_sent(self, weights: PyTree) -> int:
        return self._count(weights) * (_VALUE_BYTES + _INDEX_BYTES)

    def _count(self, weights: PyTree) -> int:
        return max(round(self.share * sum(x.size for x in jax.tree.leaves(weights))), 1)
