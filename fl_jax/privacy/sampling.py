"""Who takes part in a round, and the guarantee that follows from choosing them that way."""

import dataclasses
from typing import TYPE_CHECKING, Literal

import numpy as np

from fl_jax.checks import require_choice, require_cohort, require_count
from fl_jax.privacy.noise import GaussianNoise, require_accountable
from fl_jax.privacy.seeds import Purpose, generator

if TYPE_CHECKING:
    from fl_jax.privacy.accounting import Guarantee

_MOST_CHECKED_ROUNDS = 1000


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

        require_accountable(noise)
        if type(self) is not CohortSampler:
            require_count("rounds", rounds)
            self._require_own_draws(min(rounds, _MOST_CHECKED_ROUNDS))
        return privacy_guarantee(
            population=self.population,
            cohort_size=self.cohort_size,
            rounds=rounds,
            delta=delta,
            noise_multiplier=noise.multiplier,
            sampling=self.sampling,
            accountant=accountant,
        )

    def _require_own_draws(self, rounds: int) -> None:
        """A subclass may watch the draws, but one that changes them has another ε."""
        for number in range(rounds):
            if not np.array_equal(self.draw(number), CohortSampler.draw(self, number)):
                raise ValueError(
                    f"{type(self).__name__} draws other cohorts than CohortSampler does, so its ε "
                    "is unknown"
                )
