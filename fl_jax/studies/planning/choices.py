"""The cohort, rounds, noise and mechanism that meet a target ε for a population."""

import dataclasses
import math
from collections.abc import Sequence

from fl_jax.privacy.accounting.accountant import Guarantee
from fl_jax.privacy.accounting.calibration import calibrate, designed
from fl_jax.privacy.accounting.factorization import running_sum_error
from fl_jax.privacy.accounting.mechanism import INDEPENDENT, Mechanism
from fl_jax.progress import working_on

# A cohort is large enough once taking everybody would lower the noise by less than this factor.
_CLOSE_ENOUGH = 1.5
# Correlated noise costs memory, and asks more of the server.
_LEAST_GAIN = 0.1
_HALVINGS = 7
_CORRELATED_NOISE = {"poisson": "banded", "separated": "blt"}


@dataclasses.dataclass(frozen=True)
class Choice:
    """One way to meet the target.

    Attributes:
      noise_left: The σ_DP of the independent noise that would leave as much in the running sum.
      copies: Of the trained weights, which the noise keeps.
    """

    guarantee: Guarantee
    cohort_size: int
    rounds: int
    sampling: str
    noise: str
    separation: int
    noise_left: float
    copies: int


@dataclasses.dataclass(frozen=True)
class Target:
    """What a user asks for.

    Attributes:
      sampling: How their server can draw cohorts.
      noise: The kind that they insist on, if any.
      inherited: What a starting model has spent on the same speakers.
      canaries: So many of the population are made up, and carry no signal.
    """

    population: int
    epsilon: float
    delta: float
    sampling: str = "poisson"
    accountant: str = "pld"
    noise: str | None = None
    inherited: tuple[Mechanism, ...] = ()
    canaries: int = 0

    def choices(self, rounds: int, cohort_sizes: Sequence[int] = ()) -> tuple[Choice, list[Choice]]:
        """The one to take, and all that were weighed. Only training can tell how many rounds."""
        sizes = sorted(set(cohort_sizes or self._usual_cohort_sizes()))
        by_size = [self._choice(size, rounds) for size in sizes]
        least = min(choice.noise_left for choice in by_size)
        chosen = next(choice for choice in by_size if choice.noise_left <= _CLOSE_ENOUGH * least)
        size = chosen.cohort_size
        others = [self._choice(size, n) for n in sorted({-(-rounds // 2), 2 * rounds} - {rounds})]

        noise = self.noise or _CORRELATED_NOISE.get(self.sampling, "independent")
        if noise == "independent":
            return chosen, by_size + others
        correlated = self._choice(size, rounds, noise)
        if self.noise or correlated.noise_left < (1 - _LEAST_GAIN) * chosen.noise_left:
            chosen = correlated
        is_new = correlated.copies or chosen is correlated
        return chosen, by_size + others + ([correlated] if is_new else [])

    def _usual_cohort_sizes(self) -> list[int]:
        """Everybody, a half of them, a quarter and so on, to two digits."""
        shares = (float(f"{self.population / 2**power:.2g}") for power in range(1, _HALVINGS + 1))
        return [self.population, *(math.ceil(share) for share in shares)]

    def _choice(self, size: int, rounds: int, noise: str = "independent") -> Choice:
        sampling, target = self.sampling, (self.epsilon, self.delta)
        with working_on(f"calibrating {noise} noise for {rounds:,} rounds of {size:,}"):
            parameters = designed(
                self.population, size, rounds, sampling=sampling, noise=noise, target=target
            )
            found = calibrate(parameters, rounds, *target, self.accountant, self.inherited)
        kept = running_sum_error(parameters.correlation, rounds)
        kept /= running_sum_error(INDEPENDENT, rounds)
        noise_left = found.noise_multiplier * kept / (size * (1 - self.canaries / self.population))
        copies = parameters.correlation.buffers
        return Choice(
            found, size, rounds, sampling, noise, parameters.separation, noise_left, copies
        )
