"""The cohort, rounds, noise and mechanism that meet a target ε for a population."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from fl_jax.privacy.accounting import Guarantee
from fl_jax.privacy.calibration import calibrate
from fl_jax.privacy.correlation import INDEPENDENT
from fl_jax.privacy.design import designed
from fl_jax.privacy.factorization import running_sum_error
from fl_jax.privacy.mechanism import Mechanism

log = logging.getLogger(__name__)

# A cohort is large enough once taking everybody would lower the noise by less than this factor.
_CLOSE_ENOUGH = 1.5
# Correlated noise costs memory, and asks more of the server.
_LEAST_GAIN = 0.1
_HALVINGS = 7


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
    """What a user asks for. `sampling` is how their server can draw cohorts."""

    population: int
    epsilon: float
    delta: float
    sampling: str = "poisson"
    accountant: str = "pld"

    def choices(self, rounds: int, cohort_sizes: Sequence[int] = ()) -> tuple[Choice, list[Choice]]:
        """The one to take, and all that were weighed. Only training can tell how many rounds."""
        sizes = sorted(set(cohort_sizes or self._usual_cohort_sizes()))
        log.info("Finding the noise for %d cohort sizes, and for each mechanism.", len(sizes))
        by_size = [self._choice(size, rounds, self.sampling) for size in sizes]
        least = min(choice.noise_left for choice in by_size)
        plain = next(choice for choice in by_size if choice.noise_left <= _CLOSE_ENOUGH * least)

        size = plain.cohort_size
        others = [
            self._choice(size, rounds, sampling, noise)
            for sampling, noise in (("poisson", "banded"), ("separated", "blt"))
            if self.sampling == "poisson" or self.sampling == sampling
        ]
        best = min(others, key=lambda choice: choice.noise_left, default=plain)
        chosen = best if best.noise_left < (1 - _LEAST_GAIN) * plain.noise_left else plain
        lengths = [self._choice(size, n, self.sampling) for n in (-(-rounds // 2), 2 * rounds)]
        return chosen, by_size + lengths + others

    def _usual_cohort_sizes(self) -> list[int]:
        """Everybody, a half of them, a quarter and so on, to two digits."""
        shares = (float(f"{self.population / 2**power:.2g}") for power in range(1, _HALVINGS + 1))
        return [self.population, *(math.ceil(share) for share in shares)]

    def _choice(self, size: int, rounds: int, sampling: str, noise: str = "independent") -> Choice:
        target = (self.epsilon, self.delta)
        terms = designed(
            self.population, size, rounds, sampling=sampling, noise=noise, target=target
        )

        def mechanisms(z: float) -> list[Mechanism]:
            return [dataclasses.replace(terms, noise_multiplier=z).mechanism(rounds)]

        found = calibrate(mechanisms, *target, self.accountant)
        kept = running_sum_error(terms.correlation, rounds) / running_sum_error(INDEPENDENT, rounds)
        noise_left = found.noise_multiplier * kept / size
        copies = terms.correlation.buffers
        return Choice(found, size, rounds, sampling, noise, terms.separation, noise_left, copies)
