"""What an accountant is told, and the independent Gaussians that it comes to."""

import dataclasses
import logging
import math
from typing import NamedTuple

import numpy as np

from fl_jax.checks import require_choice, require_cohort, require_count, require_positive
from fl_jax.errors import UsageError

log = logging.getLogger(__name__)

NOISES = ("independent", "blt", "banded", "skellam")
USUAL_BITS, _FEWEST_BITS, _MOST_BITS = 16, 4, 32
# Each is a copy of the trained weights.
MOST_BUFFERS = 255
SAMPLINGS = ("poisson", "fixed", "separated")
LEAST_NOISE, MOST_NOISE = 1e-6, 1e6
MOST_ROUNDS = 10**7


@dataclasses.dataclass(frozen=True)
class Correlation:
    """The matrix that correlates noise over rounds. The default is the identity.

    With a lower-triangular Toeplitz matrix M, round t's sum gets row t of M⁻¹Z, for independent
    noise Z. The sums X then reveal no more than MX + Z does, which is a Gaussian mechanism.

    Attributes:
      decays, scales: Of a buffered linear Toeplitz matrix: θ and ω for each buffer.
      bands: Of a banded matrix: its first column down to the last band, at any scale.
      bits: Of the modular sum that Skellam noise goes into. Its matrix is the identity too.
    """

    kind: str = "independent"
    decays: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    bands: tuple[float, ...] = (1.0,)
    bits: int | None = None

    def __post_init__(self) -> None:
        require_choice("noise", self.kind, NOISES)
        if self.kind == "skellam":
            object.__setattr__(self, "bits", USUAL_BITS if self.bits is None else self.bits)
            require_count("bits", self.bits or 0, least=_FEWEST_BITS, most=_MOST_BITS)
        elif self.bits is not None:
            raise ValueError(f"bits are for skellam noise, and this is {self.kind}")
        for name in ("decays", "scales", "bands"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if len(self.decays) != len(self.scales):
            raise ValueError("a BLT needs one decay and one scale for each buffer")
        decays_fit = all(0 <= decay <= 1 for decay in self.decays)
        if not (decays_fit and all(x >= 0 for x in self.scales) and sum(self.scales) <= 1):
            raise ValueError(
                "a BLT's sensitivity is known only if its coefficients are non-negative and do not "
                "rise: give decays from 0 to 1, and non-negative scales whose sum is at most 1"
            )
        if not (self.bands and self.bands[0] > 0 and math.isfinite(math.hypot(*self.bands))):
            raise ValueError("banded noise needs finite coefficients, with the first above zero")
        if self.buffers > MOST_BUFFERS:
            raise ValueError(
                f"this noise would keep {self.buffers:,} copies of the weights, and the limit is "
                f"{MOST_BUFFERS}: choose fewer bands or buffers"
            )

    @property
    def record_v1(self) -> str:
        """The matrix, as keys and stored ids follow it. It stays if a field is renamed."""
        text = "Correlation(kind='{}', decays={}, scales={}, bands={})"
        return text.format(self.kind, self.decays, self.scales, self.bands)

    @property
    def buffers(self) -> int:
        return len(self.decays) + len(self.bands) - 1

    @property
    def least_sensitivity(self) -> float | None:
        """In the integers of a modular sum. Its noise is never scaled to a smaller one."""
        return None if self.bits is None else min(2 ** (self.bits / 2 - 2), 256.0)

    def column(self, rounds: int) -> np.ndarray:
        """M's first column. A banded one has unit norm, once it is whole."""
        column = np.zeros(rounds)
        unit = np.array(self.bands) / math.hypot(*self.bands)
        column[: len(unit)] = unit[:rounds]
        for decay, scale in zip(self.decays, self.scales, strict=True):
            column[1:] += scale * decay ** np.arange(rounds - 1)
        return column


INDEPENDENT = Correlation()


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """Rounds of Gaussian noise on the sums of sampled cohorts.

    Attributes:
      separation: b. No user takes part sooner than b rounds after their last.
      trials: It is the best of a random search, with so many such trainings on average.
    """

    population: int
    cohort_size: int
    noise_multiplier: float
    rounds: int
    sampling: str = "poisson"
    separation: int = 1
    correlation: Correlation = INDEPENDENT
    trials: float | None = None

    def __post_init__(self) -> None:
        require_schedule(self.population, self.cohort_size, self.sampling, self.separation)
        require_count("rounds", self.rounds, most=MOST_ROUNDS)
        require_positive("noise_multiplier", self.noise_multiplier)
        require_accountable_pair(self.correlation, self.sampling, self.separation)
        if self.noise_multiplier < LEAST_NOISE:
            raise UsageError(f"noise_multiplier cannot be below {LEAST_NOISE:g}")


@dataclasses.dataclass(frozen=True)
class PrivacyParameters:
    """The numbers of a privacy plan: one round, as a ledger records it.

    Attributes:
      bound: C, its first value if it adapts, or None without clipping.
      noise_multiplier: z. 0 is no noise.
    """

    population: int
    cohort_size: int
    sampling: str
    bound: float | None
    noise_multiplier: float
    separation: int = 1
    correlation: Correlation = INDEPENDENT

    @property
    def sigma(self) -> float:
        """The paper's σ_DP = z/S."""
        return self.noise_multiplier / self.cohort_size

    def mechanism(self, rounds: int, z: float | None = None) -> Mechanism:
        """So many of these rounds, with their own noise multiplier or with `z`."""
        return Mechanism(
            self.population,
            self.cohort_size,
            self.noise_multiplier if z is None else z,
            rounds,
            self.sampling,
            self.separation,
            self.correlation,
        )


def delta_within(population: int, most: float) -> float:
    """`most`, or the largest power of ten below 1/K if that is lower.

    >>> delta_within(9_999, 1e-4), delta_within(10_000, 1e-4)
    (0.0001, 1e-05)
    """
    return min(most, float(f"1e-{len(str(population))}"))


def warn_of_large_delta(delta: float, population: int) -> None:
    if delta >= 1 / population:
        log.warning(
            "δ = %g is not below 1/K = %.3g: even publishing a random client's data meets it.",
            delta,
            1 / population,
        )


def usual_sampling(noise: str, separation: int | None = None) -> str:
    """The one that goes with that kind of noise, where a user names none.

    Skellam noise is there to stop the server, from which no sampling is hidden.
    """
    is_separated = noise in ("blt", "skellam") or (noise != "banded" and separation is not None)
    return "separated" if is_separated else "poisson"


def adjacency(sampling: str, separation: int) -> str:
    """A separation rests on each user's number, which removing another user would shift."""
    if sampling == "separated" or separation > 1:
        return "zero-out"
    return "replace-one" if sampling == "fixed" else "add-remove"


def can_compose(sampling: str, other: str) -> bool:
    """A guarantee for Poisson cohorts holds under zero-out adjacency too."""
    return (sampling == "fixed") == (other == "fixed")


def require_schedule(population: int, cohort_size: int, sampling: str, separation: int) -> None:
    require_cohort(population, cohort_size)
    require_choice("sampling", sampling, SAMPLINGS)
    require_count("separation", separation)
    if sampling == "fixed" and separation > 1:
        raise ValueError("sampling=fixed keeps no separation: use sampling=separated")
    if separation * cohort_size > population:
        raise ValueError(
            f"a separation of {separation:,} with a cohort_size of {cohort_size:,} needs "
            f"{separation * cohort_size:,} clients, and the population is {population:,}: lower "
            f"cohort_size, or the separation to {population // cohort_size:,}"
        )


def require_accountable_pair(correlation: Correlation, sampling: str, separation: int) -> None:
    if correlation.kind == "blt" and sampling != "separated":
        raise ValueError(
            f"blt noise has no known ε with sampling={sampling}: use sampling=separated"
        )
    if correlation.kind == "banded" and sampling == "fixed":
        raise ValueError("banded noise has no known ε with sampling=fixed: use sampling=poisson")
    if (bands := len(correlation.bands)) > separation:
        raise ValueError(
            f"noise with {bands} bands needs a separation of {bands} or more; got {separation}"
        )


class Gaussians(NamedTuple):
    """`times` sums of sensitivity 1, each of a sample of `cohort_size` out of `population`.

    With `least_sensitivity`, their noise is Skellam's, which is close to a Gaussian. With
    `trials`, they are the best of a random search.
    """

    noise: float
    times: int
    cohort_size: int = 1
    population: int = 1
    is_fixed_size: bool = False
    least_sensitivity: float | None = None
    trials: float | None = None

    @property
    def rate(self) -> float:
        return self.cohort_size / self.population


def as_gaussians(mechanism: Mechanism) -> Gaussians:
    """Ones that are no more private than the mechanism. See docs/privacy.md."""
    # Counting less noise than there is errs on the safe side, and keeps the sums in range.
    noise = min(float(mechanism.noise_multiplier), MOST_NOISE)
    population, rounds, separation = mechanism.population, mechanism.rounds, mechanism.separation
    if mechanism.correlation.bits:
        known = against_server(mechanism)
        if mechanism.sampling != "poisson":
            return known
        return known._replace(cohort_size=separation * mechanism.cohort_size, population=population)
    if mechanism.sampling == "fixed":  # Replacing a client can move the sum by 2C.
        return Gaussians(noise / 2, rounds, mechanism.cohort_size, population, True)
    if mechanism.correlation.decays:
        from fl_jax.privacy.accounting.factorization import sensitivity  # Slow to import.

        return Gaussians(noise / sensitivity(mechanism.correlation, rounds, separation), times=1)

    # A user's columns of a banded matrix do not overlap, so each turn is a Gaussian of its own.
    turns = math.ceil(rounds / separation)
    if mechanism.sampling == "separated":
        return Gaussians(noise / math.sqrt(turns), times=1)
    return Gaussians(noise, turns, separation * mechanism.cohort_size, population)


def against_server(mechanism: Mechanism) -> Gaussians:
    """Of Skellam noise. The server knows who took part, so every turn counts in full."""
    noise = min(float(mechanism.noise_multiplier), MOST_NOISE)
    return Gaussians(
        noise / 2 if mechanism.sampling == "fixed" else noise,
        times=math.ceil(mechanism.rounds / mechanism.separation),
        least_sensitivity=mechanism.correlation.least_sensitivity,
    )
