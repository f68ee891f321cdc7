"""One value from which come the cohorts, the round's clipping and noise, and ε."""

import dataclasses
from typing import TYPE_CHECKING, Literal

from fl_jax.privacy.aggregator import GaussianSum
from fl_jax.privacy.clipping import Clipping
from fl_jax.privacy.mechanism import Terms
from fl_jax.privacy.noise import GaussianNoise, require_accountable
from fl_jax.privacy.sampling import CohortSampler

if TYPE_CHECKING:
    from fl_jax.privacy.accounting import Guarantee


@dataclasses.dataclass(frozen=True)
class PrivacyPlan:
    """Who takes part in a round, how far each can move it, and how much noise hides them.

    Give it to `federated_averaging`, and draw the cohorts with its `sampler`. Its `guarantee` then
    describes the rounds that were really taken: no number is stated twice.

    >>> from fl_jax import GlobalClip
    >>> plan = PrivacyPlan(10_000, 100, clipping=GlobalClip(0.01), noise=GaussianNoise(1.0))
    >>> round(plan.guarantee(rounds=1000, delta=1e-5).epsilon, 2)
    1.83

    Attributes:
      population: K, the number of clients.
      cohort_size: S. It sets the rate of sampling, and divides the sum.
      clipping: `GlobalClip`, `PerLayerClip`, or a rule of your own. Its bound is read once, here.
      noise: Needs `clipping`. Without it there is no ε.
      sampling: "poisson" or "fixed", as for `CohortSampler`.
    """

    population: int
    cohort_size: int
    clipping: Clipping | None = None
    noise: GaussianNoise | None = None
    sampling: Literal["poisson", "fixed"] = "poisson"
    _aggregator: GaussianSum = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.sampler()  # Checks the population, the cohort size and the sampling.
        object.__setattr__(self, "_aggregator", GaussianSum(self.clipping, self.noise))
        if self.noise is not None:
            require_accountable(self.noise)

    def sampler(self, seed: int = 0) -> CohortSampler:
        """Draws the plan's cohorts. Whoever knows `seed` knows them, and ε does not hold there."""
        return CohortSampler(self.population, self.cohort_size, sampling=self.sampling, seed=seed)

    def guarantee(self, *, rounds: int, delta: float, accountant: str = "pld") -> "Guarantee":
        """The (ε, δ) of that many rounds."""
        noise = self._aggregator.noise
        if noise is None:
            raise ValueError("there is no ε without noise: give the plan a GaussianNoise")
        return self.sampler().guarantee(noise, rounds=rounds, delta=delta, accountant=accountant)


def aggregator_of(plan: PrivacyPlan) -> GaussianSum:
    """The round's part of a plan."""
    return plan._aggregator


def terms_of(plan: PrivacyPlan) -> Terms:
    """The ledger's part of a plan."""
    aggregator = aggregator_of(plan)
    return Terms(
        plan.population,
        plan.cohort_size,
        plan.sampling,
        aggregator.bound,
        aggregator.noise_multiplier,
    )
