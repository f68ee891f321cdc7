"""The sum under secure aggregation: its arithmetic, without its cryptography (arXiv:2102.06387).

A client scales its clipped update, rotates it and rounds it to integers. The clients' integers and
their shares of the noise are added modulo 2^bits. The server undoes the rotation and the scale.
"""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from fl_jax.cores import core_count
from fl_jax.errors import UsageError
from fl_jax.privacy.aggregator import Codec
from fl_jax.privacy.noise import SkellamNoise
from fl_jax.privacy.private_sum import PrivateSum, Received, SumState, Terms
from fl_jax.privacy.seeds import Purpose, round_key
from fl_jax.trees.layers import value_count

# The sum wraps only past so many standard deviations: in under one coordinate of a million.
_HEADROOM = 5
# More bits than these need only add headroom. Past them, Poisson draws and float32 lose precision.
_LARGEST_DEVIATION, _LARGEST_SCALE = 2.0**17, 2.0**22
# For float32's rounding, in the clipping and in the check of the squared norm.
_SLACK = 1e-3
_MOST_ROUNDINGS = 64
_MOST_INFLATION = 3
_LARGEST_FACTOR = 128
_CHANCE_OF_TOO_FEW = 1e-3
# Each part of this size has its own generator, so the noise does not follow the number of cores.
_DRAWN_BY_A_THREAD = 2**17


class ModularSum(PrivateSum):
    """Each client adds a share of Skellam noise to its integers."""

    def terms(self, state: SumState, weights: PyTree, key: PRNGKeyArray, number: Array) -> Terms:
        key = round_key(key, Purpose.ROTATION, number)
        return Terms(signs=jax.random.rademacher(key, (self.grid(weights).length,), jnp.int8))

    def encode(self, update: PyTree, terms: Terms, key: PRNGKeyArray) -> Int[Array, " length"]:
        """It rounds at random, again and again until the norm is within its bound."""
        grid = self.grid(update)
        flat = (ravel_pytree(update)[0] / grid.bound * grid.scale).astype("float32")
        exact = _hadamard(jnp.asarray(terms.signs) * jnp.pad(flat, (0, grid.length - grid.size)))
        below = _rounded_down(exact)

        def attempt(before: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            uniform = jax.random.uniform(jax.random.fold_in(key, before[0]), exact.shape, "float32")
            rounded = below + (uniform < exact - below)
            fits = jnp.sum(jnp.square(rounded)) <= (1 - _SLACK / 2) * grid.sensitivity**2
            return before[0] + 1, rounded, fits

        _, rounded, fits = jax.lax.while_loop(
            lambda tried: ~tried[2] & (tried[0] < _MOST_ROUNDINGS),
            attempt,
            (jnp.int32(0), below, jnp.bool(False)),
        )
        return jnp.where(fits, rounded, 0).astype(jnp.int32)

    def zeros(self, weights: PyTree) -> Int[Array, " length"]:
        return jnp.zeros(self.grid(weights).length, jnp.int32)

    def decode(self, total: Int[Array, " length"], terms: Terms, weights: PyTree) -> PyTree:
        """An int32 wraps as the modular sum does, so its low bits are that sum."""
        grid = self.grid(weights)
        unused = 32 - grid.noise.bits
        wrapped = ((total << unused) >> unused).astype("float32")
        flat = jnp.asarray(terms.signs) * _hadamard(wrapped) * (grid.bound / grid.scale)
        own, as_tree = ravel_pytree(weights)
        return as_tree(flat[: grid.size].astype(own.dtype))

    def release(
        self, received: Received, weights: PyTree, state: SumState, key: PRNGKeyArray
    ) -> tuple[PyTree, SumState]:
        total, draw = received.total, self.grid(weights).draw_noise
        if self.noise_multiplier:
            shape = jax.ShapeDtypeStruct(total.shape, total.dtype)
            arguments = (jax.random.key_data(key), received.reporting)
            total = total + jax.pure_callback(draw, shape, *arguments, vmap_method="sequential")
        return self._mean(self.decode(total, received.terms, weights)), state

    def bytes_sent(self, weights: PyTree, codec: Codec | None) -> int:
        grid = self.grid(weights)
        return math.ceil(grid.length * grid.noise.bits / 8)

    @functools.cached_property
    def fewest(self) -> int | None:
        """So many that about one round in a thousand has fewer."""
        if not (self.drop_out and self.noise_multiplier):
            return None
        from scipy.stats import binom  # Slow to import.

        return max(int(binom.ppf(_CHANCE_OF_TOO_FEW, int(self.cohort_size), 1 - self.drop_out)), 1)

    def inflation(self, weights: PyTree) -> float:
        return self.grid(weights).inflation

    def grid(self, weights: PyTree) -> "Grid":
        assert isinstance(self.noise, SkellamNoise)
        assert self.bound is not None
        return Grid(self.noise, self.bound, self.cohort_size, self.fewest, value_count(weights))


@dataclasses.dataclass(frozen=True)
class Grid:
    """The integers that stand for updates of `size` numbers and of norm at most `bound`.

    Attributes:
      fewest: Each client's share of the noise is made for so many clients. With None, nobody
        drops out, and it is made for the number who were drawn.
    """

    noise: SkellamNoise
    bound: float
    cohort_size: float
    fewest: int | None
    size: int

    def __post_init__(self) -> None:
        if not self.scale or self.inflation > _MOST_INFLATION:
            raise UsageError(
                f"{self.noise.bits} bits are too few for {self.size:,} weights, in cohorts of "
                f"{self.cohort_size:g} with this much noise: the sum would wrap, or rounding would "
                "drown it. Raise `bits`."
            )

    @property
    def length(self) -> int:
        """The rotation needs a power of two."""
        return 1 << (self.size - 1).bit_length()

    @functools.cached_property
    def scale(self) -> float:
        """C/γ: the bound in integer units. It is the largest at which the sum seldom wraps."""
        clients = self.cohort_size + 3 * math.sqrt(self.cohort_size)
        noise = self.noise.multiplier**2 * self.cohort_size / (self.fewest or self.cohort_size)
        room = min(2 ** (self.noise.bits - 1) / _HEADROOM, _LARGEST_DEVIATION) ** 2

        def variance(scale: float) -> float:
            signal, rounding = (clients * scale) ** 2 / self.length, clients / 4
            return signal + rounding + noise * self._sensitivity_at(scale) ** 2

        low, high = 0.0, _LARGEST_SCALE
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if variance(middle) <= room else (low, middle)
        return low

    @property
    def sensitivity(self) -> float:
        """Δ₂: the most that the norm of a client's integers may be."""
        return self._sensitivity_at(self.scale)

    @property
    def inflation(self) -> float:
        """That bound over C, and so the noise over zC."""
        return self.sensitivity / self.scale

    def draw_noise(self, words: np.ndarray, reporting: np.ndarray) -> np.ndarray:
        """The clients' shares add up to one Skellam draw, so only that is drawn.

        NumPy draws it, on every core. `jax.random.poisson` has the wrong variance at such rates.
        """
        shares = 1 if self.fewest is None else int(reporting) / self.fewest
        rate = shares * (self.noise.multiplier * self.sensitivity) ** 2 / 2
        parts = np.empty(self.length, np.int32).reshape(-1, min(self.length, _DRAWN_BY_A_THREAD))

        def draw(part: np.ndarray, rng: np.random.Generator) -> None:
            part[:] = rng.poisson(rate, len(part)) - rng.poisson(rate, len(part))

        generators = np.random.default_rng(np.asarray(words).tolist()).spawn(len(parts))
        with ThreadPoolExecutor(core_count()) as threads:
            list(threads.map(draw, parts, generators))
        return parts.ravel()

    def _sensitivity_at(self, scale: float) -> float:
        """A rounding is within it with a chance of 39% or more."""
        squared = scale**2 + self.length / 4 + scale + math.sqrt(self.length) / 2
        return max(math.sqrt((1 + _SLACK) * squared), self.noise.correlation.least_sensitivity or 0)


@jax.custom_jvp
def _rounded_down(x: Array) -> Array:
    return jnp.floor(x)


@_rounded_down.defjvp
def _no_slope(inputs: tuple[Array], slopes: tuple[Array]) -> NoReturn:
    raise UsageError("A sum of integers has no derivative. Differentiate under GaussianNoise.")


def _hadamard(x: Float[Array, " length"]) -> Float[Array, " length"]:
    """The orthogonal transform, which is its own inverse, as a few small matrix products."""
    length, done = len(x), 1
    while done < length:
        factor = min(_LARGEST_FACTOR, length // done)
        numbers = np.arange(factor)
        matrix = (-1.0) ** np.bitwise_count(numbers[:, None] & numbers[None]) / math.sqrt(factor)
        # Each product also moves its axis to the front, so that the last leaves them in order.
        x = jnp.einsum("ab,nb->an", matrix.astype("f"), x.reshape(-1, factor), precision="highest")
        done *= factor
    return x.reshape(length)
