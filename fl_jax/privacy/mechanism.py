"""What an accountant is told."""

import dataclasses

from fl_jax.checks import require_choice, require_cohort, require_count, require_positive

ADJACENCY = {"poisson": "add-remove", "fixed": "replace-one"}
LEAST_NOISE, MOST_NOISE = 1e-6, 1e6
MOST_ROUNDS = 10**7


@dataclasses.dataclass(frozen=True)
class Mechanism:
    """Rounds of the sampled Gaussian mechanism."""

    population: int
    cohort_size: int
    noise_multiplier: float
    rounds: int
    sampling: str = "poisson"

    def __post_init__(self) -> None:
        require_cohort(self.population, self.cohort_size)
        require_count("rounds", self.rounds, most=MOST_ROUNDS)
        require_positive("noise_multiplier", self.noise_multiplier)
        require_choice("sampling", self.sampling, ADJACENCY)
        if self.noise_multiplier < LEAST_NOISE:
            raise ValueError(f"noise_multiplier cannot be below {LEAST_NOISE:g}")

    @property
    def rate(self) -> float:
        return self.cohort_size / self.population

    @property
    def unit_noise(self) -> float:
        """The noise over the sum's sensitivity, which is 2C where a client can be replaced."""
        # Counting less noise than there is errs on the safe side, and keeps the sums in range.
        return min(float(self.noise_multiplier), MOST_NOISE) / (
            2 if self.sampling == "fixed" else 1
        )


@dataclasses.dataclass(frozen=True)
class Terms:
    """The numbers of a privacy plan: one round, as a ledger records it.

    Attributes:
      bound: C, or None without clipping.
      noise_multiplier: z. 0 is no noise.
    """

    population: int
    cohort_size: int
    sampling: str
    bound: float | None
    noise_multiplier: float

    def mechanism(self, rounds: int) -> Mechanism:
        return Mechanism(
            self.population, self.cohort_size, self.noise_multiplier, rounds, self.sampling
        )
