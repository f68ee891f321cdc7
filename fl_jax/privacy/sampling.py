"""Who takes part in a round, and the guarantee that follows from choosing them that way."""

import dataclasses
from typing import TYPE_CHECKING, Literal

import numpy as np

from fl_jax.checks import require_choice, require_cohort, require_count
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.privacy.seeds import Purpose, generator

if TYPE_CHECKING:
    from fl_jax.privacy.accounting import Guarantee


@dataclasses.dataclass(frozen=True)
class CohortSampler:
    """Draws each round's clients from 0 … population − 1.

    Attributes:
      population: K.
      cohort_size: S.
      sampling: With "poisson", each client joins independently with probability S/K. With
        "fixed", exactly S do, which gives a far larger ε for the same noise.
      seed: Whoever knows it knows every cohort.

    >>> len(CohortSampler(1000, 10, sampling="fixed").draw(round_number=0))
    10
    """

    population: int
    cohort_size: int
    _: dataclasses.KW_ONLY
    sampling: Literal["poisson", "fixed"] = "poisson"
    seed: int = 0

    def __post_init__(self) -> None:
        require_cohort(self.population, self.cohort_size)
        require_choice("sampling", self.sampling, ("poisson", "fixed"))
        require_count("seed", self.seed, least=0)

    def draw(self, round_number: int) -> np.ndarray:
        """The sorted ids of one round's clients. Give each round its own number."""
        rng = generator(self.seed, Purpose.SAMPLING, int(round_number))
        size = self.cohort_size
        if self.sampling == "poisson":
            # A uniform subset of binomial size is K coin flips, at a cost that follows S.
            size = rng.binomial(self.population, self.cohort_size / self.population)
        return np.sort(rng.choice(self.population, size, replace=False))

    def guarantee(
        self, noise: GaussianNoise, *, rounds: int, delta: float, accountant: str = "pld"
    ) -> "Guarantee":
        """The (ε, δ) of `rounds` rounds with this sampler's cohorts and that noise."""
        from fl_jax.privacy.guarantee import privacy_guarantee  # SciPy is slow to import.

        if not isinstance(noise, GaussianNoise):
            raise ValueError("there is no ε without noise: pass the round's GaussianNoise")
        return privacy_guarantee(
            population=self.population,
            cohort_size=self.cohort_size,
            rounds=rounds,
            delta=delta,
            noise_multiplier=noise.multiplier,
            sampling=self.sampling,
            accountant=accountant,
        )
