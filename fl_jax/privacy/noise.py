"""The noise on a cohort's sum: independent in each round, correlated, or added by the clients."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from fl_jax.checks import require_count, require_positive
from fl_jax.privacy import gaussian
from fl_jax.privacy.accounting.mechanism import INDEPENDENT, USUAL_BITS, Correlation
from fl_jax.trees.layers import cut_like

# Past noise. Each has the sum's leaves, and is sharded as they are.
Buffers = tuple[PyTree, ...]
_OLD_PADDING = 3072


@dataclasses.dataclass(frozen=True)
class Noise:
    """The base of the four kinds that are accounted."""

    multiplier: float

    def __post_init__(self) -> None:
        require_positive("the noise multiplier", self.multiplier, or_zero=True)


@dataclasses.dataclass(frozen=True)
class GaussianNoise(Noise):
    """Adds N(0, (zC)²) to every coordinate of a cohort's sum.

    z is `multiplier` and C the clipping rule's sensitivity. The paper's σ_DP is z/S for a cohort
    size S.
    """

    def add_to(self, total: PyTree, sensitivity: float | Array, key: PRNGKeyArray) -> PyTree:
        return _with_noise(total, self.multiplier, sensitivity, *gaussian.draw_like(key, total))


@dataclasses.dataclass(frozen=True)
class CorrelatedNoise(Noise, abc.ABC):
    """Noise of which later rounds take a part back, so that less of it builds up in the weights.

    The server keeps buffers of past noise in its state. They are as secret as the noise.
    """

    @property
    @abc.abstractmethod
    def correlation(self) -> Correlation: ...

    def empty_buffers(self, total: PyTree) -> Buffers:
        return (optax.tree.zeros_like(total, "float32"),) * self.correlation.buffers

    def add_to(
        self, total: PyTree, sensitivity: float | Array, key: PRNGKeyArray, buffers: Buffers
    ) -> tuple[PyTree, Buffers]:
        """The buffers are in units of the sensitivity, which may thus change between rounds."""
        fresh, dither = gaussian.draw_like(key, total)
        pairs = jax.tree.map(lambda z, *past: self._correlate(z, past), fresh, *buffers)
        outer, inner = jax.tree.structure(total), jax.tree.structure((0, (0,) * len(buffers)))
        noise, buffers = jax.tree.transpose(outer, inner, pairs)
        return _with_noise(total, self.multiplier, sensitivity, noise, dither), buffers

    @abc.abstractmethod
    def _correlate(self, fresh: Array, buffers: Buffers) -> tuple[Array, Buffers]:
        """The next row of M⁻¹Z from the next row of Z, for one leaf."""


@dataclasses.dataclass(frozen=True)
class BLTNoise(CorrelatedNoise):
    """Buffered linear Toeplitz noise (arXiv:2408.08868), for `sampling="separated"`.

    Its matrix has the first column 1, Σω, Σωθ, Σωθ², ... Each pair of θ and ω costs one float32
    copy of the trained weights.

    Attributes:
      multiplier: z: the standard deviation of the independent noise that it is made from, over C.
      decays: Each buffer's θ, from 0 to 1.
      scales: Each buffer's ω. None is negative, and their sum is at most 1.
    """

    decays: Sequence[float]
    scales: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        checked = self.correlation
        object.__setattr__(self, "decays", checked.decays)
        object.__setattr__(self, "scales", checked.scales)

    @classmethod
    def optimized(cls, multiplier: float, *, rounds: int, separation: int) -> Self:
        """With the least error in the sums' running total, for its ε. It takes some seconds."""
        from fl_jax.privacy.accounting.factorization import best_blt  # Slow to import.

        require_count("rounds", rounds)
        require_count("separation", separation)
        best = best_blt(rounds, separation)
        return cls(multiplier, best.decays, best.scales)

    @property
    def correlation(self) -> Correlation:
        return Correlation("blt", tuple(self.decays), tuple(self.scales))

    def _correlate(self, fresh: Array, buffers: Buffers) -> tuple[Array, Buffers]:
        noise = fresh - sum(scale * past for scale, past in zip(self.scales, buffers, strict=True))
        # Through 1 − θ, since float32 would round a θ near 1 to another mechanism's.
        pairs = zip(self.decays, buffers, strict=True)
        return noise, tuple(past + (noise - (1 - decay) * past) for decay, past in pairs)


@dataclasses.dataclass(frozen=True)
class BandedNoise(CorrelatedNoise):
    """Banded noise (arXiv:2306.08153), for cohorts with a `separation` of its bands or more.

    Attributes:
      multiplier: z: the standard deviation of the independent noise that it is made from, over C.
      coefficients: The matrix's first column, which is scaled to unit norm. Each but the first
        costs one float32 copy of the trained weights.
    """

    coefficients: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "coefficients", self.correlation.bands)
        if np.abs(np.roots(self.coefficients)).max(initial=0) > 1 + 1e-9:
            raise ValueError(
                "with these coefficients the noise would grow from round to round, until rounding "
                "voids ε: give positive ones that fall, or use BandedNoise.optimized"
            )

    @classmethod
    def optimized(cls, multiplier: float, *, rounds: int, separation: int) -> Self:
        """With that many bands, and the least error in the sums' running total."""
        from fl_jax.privacy.accounting.factorization import best_banded  # Slow to import.

        require_count("rounds", rounds)
        return cls(multiplier, best_banded(rounds, separation).bands)

    @property
    def correlation(self) -> Correlation:
        return Correlation("banded", bands=tuple(self.coefficients))

    def _correlate(self, fresh: Array, buffers: Buffers) -> tuple[Array, Buffers]:
        first, *rest = self.correlation.column(len(self.coefficients)).tolist()
        noise = (fresh - sum(c * past for c, past in zip(rest, buffers, strict=True))) / first
        return noise, (noise, *buffers)[:-1]


@dataclasses.dataclass(frozen=True)
class SkellamNoise(Noise):
    """Secure aggregation with distributed noise (arXiv:2110.04995), so the server is not trusted.

    Each client rounds its update to integers and adds a share of the noise. The server sees only
    their sum, modulo 2^`bits`.

    Attributes:
      multiplier: z: the standard deviation of the noise on the sum, over the bound on a rounded
        update. With enough bits, that bound is very close to C.
    """

    bits: int = USUAL_BITS

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "bits", self.correlation.bits)

    @property
    def correlation(self) -> Correlation:
        return Correlation("skellam", bits=self.bits)


def noise_with(multiplier: float, correlation: Correlation) -> Noise:
    if correlation.kind == "blt":
        return BLTNoise(multiplier, correlation.decays, correlation.scales)
    if correlation.kind == "banded":
        return BandedNoise(multiplier, correlation.bands)
    if correlation.bits:
        return SkellamNoise(multiplier, correlation.bits)
    return GaussianNoise(multiplier)


def correlation_of(noise: Noise | None) -> Correlation:
    return noise.correlation if isinstance(noise, CorrelatedNoise | SkellamNoise) else INDEPENDENT


def fits(buffer: PyTree, like: PyTree) -> bool:
    """Whether it holds the noise of such a sum."""
    if hasattr(buffer, "shape"):
        return 0 <= buffer.size - optax.tree.size(like) < _OLD_PADDING
    return [x.shape for x in jax.tree.leaves(buffer)] == [x.shape for x in jax.tree.leaves(like)]


def by_leaf(buffers: Buffers, like: PyTree) -> Buffers:
    """In a state that release 0.3.0 or an earlier one made, each buffer is one padded vector."""
    return tuple(cut_like(like, x.ravel()) if hasattr(x, "shape") else x for x in buffers)


def _with_noise(
    total: PyTree, multiplier: float, sensitivity: float | Array, noise: PyTree, dither: PyTree
) -> PyTree:
    """`noise` is in units of multiplier × sensitivity."""
    if not multiplier:
        return total
    sigma = multiplier * sensitivity
    return jax.tree.map(lambda x, *own: gaussian.with_noise(x, sigma, *own), total, noise, dither)


def require_accountable(noise: object) -> None:
    if not isinstance(noise, Noise):
        raise ValueError("there is no ε without noise: pass the round's GaussianNoise")
    if type(noise) not in (GaussianNoise, BLTNoise, BandedNoise, SkellamNoise):
        raise ValueError(
            f"the ε of {type(noise).__name__} is unknown: only GaussianNoise, BLTNoise, "
            "BandedNoise and SkellamNoise themselves are accounted, and no subclass"
        )
