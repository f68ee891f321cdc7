"""The two private sums: of floats with noise from the server, and of integers with the clients'."""

import math

import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.privacy.aggregator import Codec
from fl_jax.privacy.clipping import AdaptiveClip, Clipping
from fl_jax.privacy.modular_arithmetic import ModularArithmetic, fewest_reporting
from fl_jax.privacy.noise import Buffers, CorrelatedNoise, GaussianNoise, Noise, SkellamNoise
from fl_jax.privacy.private_sum import PrivateSum, Received, SumState, Terms
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.layers import byte_count, value_count


def private_sum_with(
    cohort_size: float,
    clipping: Clipping | None = None,
    noise: Noise | None = None,
    drop_out: float = 0.0,
) -> PrivateSum:
    if not isinstance(noise, SkellamNoise):
        return GaussianSum(cohort_size, clipping, noise, drop_out)
    if isinstance(clipping, AdaptiveClip):
        raise ValueError(
            "the integers of Skellam noise are scaled to one bound: clip to a fixed one, or "
            "adapt it under Gaussian noise"
        )
    return ModularSum(cohort_size, clipping, noise, drop_out)


class GaussianSum(PrivateSum):
    """The server adds the noise, if there is any: independent in each round, or correlated."""

    def encode(self, update: PyTree, terms: Terms, key: PRNGKeyArray) -> PyTree:
        return update

    def zeros(self, weights: PyTree) -> PyTree:
        return optax.tree.zeros_like(weights)

    def decode(self, total: PyTree, terms: Terms, weights: PyTree) -> PyTree:
        return total

    def bytes_sent(self, weights: PyTree, codec: Codec | None) -> int:
        return codec.bytes_sent(weights) if codec else byte_count(weights)

    def release(
        self, received: Received, weights: PyTree, state: SumState, key: PRNGKeyArray
    ) -> tuple[PyTree, SumState]:
        total, votes = received.total, received.votes
        if self._adaptive is None or state.bound is None:
            total, buffers = self._noisy(total, self.bound, key, state.buffers)
            return self._mean(total), state._replace(buffers=buffers)
        # The votes become one more coordinate of the sum, scaled so that they get their own noise.
        # One client moves that longer vector by at most `reach`, so z accounts for it as a whole.
        reach = state.bound / math.sqrt(1 - self._count_share**2)
        scale = 2 * self._count_share * reach if self._count_share else jnp.float32(1)
        (total, scaled), buffers = self._noisy((total, scale * votes), reach, key, state.buffers)
        within_share = 0.5 + self._mean(scaled / scale) / (1 - self.drop_out)
        bound = self._adaptive.next_bound(state.bound, within_share)
        return self._mean(total), state._replace(bound=bound, buffers=buffers)

    def _noisy(
        self, total: PyTree, reach: float | Array | None, key: PRNGKeyArray, buffers: Buffers
    ) -> tuple[PyTree, Buffers]:
        if self.noise is None or reach is None:
            return total, buffers
        if isinstance(self.noise, CorrelatedNoise):
            return self.noise.add_to(total, reach, key, buffers)
        assert isinstance(self.noise, GaussianNoise)
        return self.noise.add_to(total, reach, key), buffers

    @property
    def client_part(self) -> object:
        """Runs that differ only in their noise share their clients' programs."""
        return self.clipping, self.bound


class ModularSum(PrivateSum):
    """Secure aggregation: each client adds a share of Skellam noise to its integers."""

    def terms(self, state: SumState, weights: PyTree, key: PRNGKeyArray, number: Array) -> Terms:
        key = round_key(key, Purpose.ROTATION, number)
        return Terms(signs=self._arithmetic(weights).signs(key))

    def encode(self, update: PyTree, terms: Terms, key: PRNGKeyArray) -> PyTree:
        return self._arithmetic(update).encode(update, jnp.asarray(terms.signs), key)

    def zeros(self, weights: PyTree) -> PyTree:
        return self._arithmetic(weights).zeros()

    def decode(self, total: PyTree, terms: Terms, weights: PyTree) -> PyTree:
        return self._arithmetic(weights).decode(total, jnp.asarray(terms.signs), weights)

    def bytes_sent(self, weights: PyTree, codec: Codec | None) -> int:
        return self._arithmetic(weights).bytes_per_client

    def release(
        self, received: Received, weights: PyTree, state: SumState, key: PRNGKeyArray
    ) -> tuple[PyTree, SumState]:
        noisy = self._arithmetic(weights).with_noise(received.total, key, received.reporting)
        return self._mean(self.decode(noisy, received.terms, weights)), state

    @property
    def fewest(self) -> int | None:
        if not (self.drop_out and self.noise_multiplier):
            return None
        return fewest_reporting(int(self.cohort_size), self.drop_out)

    def inflation(self, weights: PyTree) -> float:
        return self._arithmetic(weights).inflation

    def _arithmetic(self, weights: PyTree) -> ModularArithmetic:
        assert isinstance(self.noise, SkellamNoise)
        assert self.bound is not None
        size = value_count(weights)
        return ModularArithmetic(self.noise, self.bound, self.cohort_size, self.fewest, size)
