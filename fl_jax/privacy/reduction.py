"""Every mechanism as independent Gaussians, which dp-accounting knows. See docs/privacy.md."""

import math
from typing import NamedTuple

import numpy as np

from fl_jax.privacy.mechanism import MOST_NOISE, Mechanism


class Gaussians(NamedTuple):
    """`times` sums of sensitivity 1, each of a sample of `cohort_size` out of `population`."""

    noise: float
    times: int
    cohort_size: int = 1
    population: int = 1
    is_fixed_size: bool = False

    @property
    def rate(self) -> float:
        return self.cohort_size / self.population


def as_gaussians(mechanism: Mechanism) -> list[Gaussians]:
    """They are together no more private than the mechanism."""
    # Counting less noise than there is errs on the safe side, and keeps the sums in range.
    noise = min(float(mechanism.noise_multiplier), MOST_NOISE)
    population, separation = mechanism.population, mechanism.separation
    if mechanism.sampling == "fixed":  # Replacing a client can move the sum by 2C.
        return [Gaussians(noise / 2, mechanism.rounds, mechanism.cohort_size, population, True)]
    if mechanism.correlation.decays:
        return [Gaussians(noise / _blt_sensitivity(mechanism), times=1)]

    # A user's columns of a banded matrix do not overlap, so each turn is a Gaussian of its own.
    turns = sum(math.ceil(rounds / separation) for rounds in (mechanism.rounds, *mechanism.lost))
    # But the end of a column that a checkpoint cuts is seen again after each kill.
    kills = len(mechanism.lost)
    seen_again = kills * (1 - mechanism.correlation.column(1)[0] ** 2)
    if mechanism.sampling == "separated":
        return [Gaussians(noise / math.sqrt(turns + seen_again), times=1)]
    sampled = Gaussians(noise, turns, separation * mechanism.cohort_size, population)
    if not seen_again:
        return [sampled]
    # Both views follow one draw, so they are one sampled Gaussian with a longer column.
    return [sampled, sampled._replace(noise=noise / math.sqrt(1 + seen_again), times=kills)]


def _blt_sensitivity(mechanism: Mechanism) -> float:
    """A lost stretch adds its own rows of MX, which also hold the user's turns before it."""
    from fl_jax.privacy.factorization import sensitivity  # Slow to import.

    correlation, separation = mechanism.correlation, mechanism.separation
    furthest = mechanism.rounds + sum(mechanism.lost)

    def of_lost(length: int) -> float:
        # At worst, the earlier turns were just before the stretch, and every b rounds before that.
        column = correlation.column(furthest + length)
        earlier = [column[row + 1 : row + furthest : separation].sum() for row in range(length)]
        apart = float(np.linalg.norm(earlier)) + sensitivity(correlation, length, separation)
        return min(apart, sensitivity(correlation, furthest, separation))

    kept = sensitivity(correlation, mechanism.rounds, separation)
    return math.hypot(kept, *map(of_lost, mechanism.lost))
