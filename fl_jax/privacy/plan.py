"""One value from which come the cohorts, the round's clipping and noise, and ε."""

import dataclasses
from typing import TYPE_CHECKING

from fl_jax.accounting.mechanism import PrivacyParameters, require_accountable_pair
from fl_jax.checks import require_cohort
from fl_jax.privacy.clipping import Clipping
from fl_jax.privacy.noise import Noise, correlation_of
from fl_jax.privacy.private_sum import PrivateSum
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.secrecy import DrawnSecret, derive, require_secret

if TYPE_CHECKING:
    from fl_jax.accounting.accountant import Guarantee


@dataclasses.dataclass(frozen=True)
class PrivacyPlan:
    """Who takes part in a round, how far each can move it, and how much noise hides them.

    Give it to `federated_averaging`, and draw the cohorts with its `sampler`. Its `guarantee` then
    describes the rounds that were really taken: no number is stated twice.

    Examples:
      >>> from fl_jax import GaussianNoise, GlobalClip
      >>> plan = PrivacyPlan(10_000, 100, clipping=GlobalClip(0.01), noise=GaussianNoise(1.0))
      >>> round(plan.guarantee(rounds=1000, delta=1e-5).epsilon, 2)
      1.83

    Attributes:
      population: K, the number of clients.
      cohort_size: S. It sets the rate of sampling, and divides the sum.
      clipping: `GlobalClip`, `PerLayerClip`, `AdaptiveClip`, or a rule of your own. Its bound is
        read once, here.
      noise: `GaussianNoise`, `BLTNoise`, `BandedNoise` or `SkellamNoise`. It needs `clipping`.
        Without it there is no ε. One that cannot be accounted with this sampling is refused.
      sampling, separation, drop_out: As for `CohortSampler`.
      secret: The 32 bytes from which a plan with noise draws that noise and its cohorts. They come
        from the system's entropy. Give an earlier plan's only to repeat its training exactly.
    """

    population: int
    cohort_size: int
    clipping: Clipping | None = None
    noise: Noise | None = None
    sampling: str = "poisson"
    separation: int | None = None
    drop_out: float = 0.0
    secret: bytes | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # An argument, so that `dataclasses.replace` passes it on together with the secret.
    _drawn: DrawnSecret | None = dataclasses.field(
        default=None, kw_only=True, repr=False, compare=False
    )
    _private_sum: PrivateSum = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_cohort(self.population, self.cohort_size)
        private_sum = PrivateSum(self.cohort_size, self.clipping, self.noise, self.drop_out)
        object.__setattr__(self, "_private_sum", private_sum)
        if self.secret is not None:
            require_secret(self.secret)
        elif self.noise is not None:
            object.__setattr__(self, "_drawn", drawn := DrawnSecret())
            object.__setattr__(self, "secret", drawn.secret)
        separation = self.sampler().groups
        if self.noise is not None:
            require_accountable_pair(correlation_of(self.noise), self.sampling, separation)
        if private_sum.fewest is not None and self.sampling == "poisson":
            raise ValueError(
                "with drop-outs, the amount of Skellam noise shows how many clients took part, "
                "which sampling=poisson must hide: use sampling=separated"
            )

    def sampler(self, seed: int = 0) -> CohortSampler:
        """Draws the plan's cohorts: from `seed` and, if the plan has noise, from its secret."""
        secret = None
        if self.secret is not None and self._private_sum.noise_multiplier:
            secret = derive(self.secret, "cohorts", self._private_sum.description)
        return CohortSampler(
            self.population,
            self.cohort_size,
            sampling=self.sampling,
            seed=seed,
            separation=self.separation,
            drop_out=self.drop_out,
            secret=secret,
        )

    def guarantee(self, *, rounds: int, delta: float, accountant: str = "pld") -> "Guarantee":
        """The (ε, δ) of that many rounds."""
        noise = self._private_sum.noise
        if noise is None:
            raise ValueError("there is no ε without noise: give the plan a GaussianNoise")
        return self.sampler().guarantee(noise, rounds=rounds, delta=delta, accountant=accountant)


def private_sum_of(plan: PrivacyPlan) -> PrivateSum:
    """The round's part of a plan."""
    return plan._private_sum


def secret_of(plan: PrivacyPlan) -> DrawnSecret | bytes | None:
    """The plan's own, or the one that it was given."""
    is_own = plan._drawn is not None and plan._drawn.secret == plan.secret
    return plan._drawn if is_own else plan.secret


def parameters_of(plan: PrivacyPlan) -> PrivacyParameters:
    """The ledger's part of a plan."""
    private_sum = private_sum_of(plan)
    return PrivacyParameters(
        plan.population,
        plan.cohort_size,
        plan.sampling,
        private_sum.bound,
        private_sum.noise_multiplier,
        plan.sampler().groups,
        correlation_of(private_sum.noise),
    )
