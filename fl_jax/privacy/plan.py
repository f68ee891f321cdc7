"""One value from which come the cohorts, the round's clipping and noise, and ε."""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from fl_jax.checks import require_cohort
from fl_jax.privacy.accounting.mechanism import (
    PrivacyParameters,
    adjacency,
    require_accountable_pair,
    usual_sampling,
    warn_of_large_delta,
)
from fl_jax.privacy.clipping import AdaptiveClip, Clipping
from fl_jax.privacy.modular_sum import ModularSum
from fl_jax.privacy.noise import Noise, SkellamNoise, correlation_of
from fl_jax.privacy.private_sum import GaussianSum, PrivateSum
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.secrecy import DrawnSecret, derive, require_secret
from fl_jax.privacy.served import ServedRounds
from fl_jax.trees.jaxprs import is_tracing

if TYPE_CHECKING:
    from fl_jax.privacy.accounting.accountant import Guarantee

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PrivacyPlan:
    """Who takes part in a round, how far each can move it, and how much noise hides them.

    Give it to `federated_averaging`, and draw the cohorts with its `sampler`. Its `guarantee` then
    describes the rounds that were really taken: no number is stated twice.

    A copy, such as a process pool makes, draws a secret of its own. It knows of the rounds that
    were served before it was made, and from then on counts only its own. `dataclasses.replace`
    makes a new plan, which has served nothing. It never takes on a secret that this one drew, not
    even as `secret=plan.secret`: give that to `PrivacyPlan` itself.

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
      sampling, separation, drop_out: As for `CohortSampler`. By default, cohorts are "separated"
        under BLT or Skellam noise, and otherwise "poisson".
      secret: The 32 bytes from which a plan with noise draws that noise and its cohorts. They come
        from the system's entropy. Give an earlier plan's only to repeat its training exactly.
    """

    population: int
    cohort_size: int
    clipping: Clipping | None = None
    noise: Noise | None = None
    sampling: str = "auto"
    separation: int | None = None
    drop_out: float = 0.0
    secret: bytes | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # An argument, so that a secret which `dataclasses.replace` passes on is not taken as given.
    _drawn: DrawnSecret | None = dataclasses.field(
        default=None, kw_only=True, repr=False, compare=False
    )
    _private_sum: PrivateSum = dataclasses.field(init=False, repr=False)
    _served: ServedRounds = dataclasses.field(
        default_factory=ServedRounds, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        require_cohort(self.population, self.cohort_size)
        private_sum = private_sum_with(self.cohort_size, self.clipping, self.noise, self.drop_out)
        object.__setattr__(self, "_private_sum", private_sum)
        if self.sampling == "auto":
            object.__setattr__(self, "sampling", usual_sampling(correlation_of(self.noise).kind))
        if self.secret is None or (self._drawn and self._drawn.secret == self.secret):
            self._take(None if self.noise is None else DrawnSecret())
        else:
            require_secret(self.secret)
            object.__setattr__(self, "_drawn", None)
        separation = self.sampler().groups
        if self.noise is not None:
            require_accountable_pair(correlation_of(self.noise), self.sampling, separation)
        if private_sum.fewest is not None and self.sampling == "poisson":
            raise ValueError(
                "with drop-outs, the amount of Skellam noise shows how many clients took part, "
                "which sampling=poisson must hide: use sampling=separated"
            )
        self._served.belong_to(parameters_of(self))

    def __getstate__(self) -> dict[str, Any]:
        self._served.wait()
        return vars(self) | ({"secret": None} if self._drawn else {})

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if self._drawn:
            self._take(self._drawn)

    def __copy__(self) -> "PrivacyPlan":
        return self

    def _take(self, drawn: DrawnSecret | None) -> None:
        vars(self).update(_drawn=drawn, secret=drawn and drawn.secret)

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
            _drawn=self._served.drawn if secret else None,
        )

    def guarantee(
        self, *, delta: float, rounds: int | None = None, accountant: str = "pld"
    ) -> "Guarantee":
        """The (ε, δ) of every round that the plan has served, in all its trainings.

        With `rounds`, it is that of one training of so many rounds, which may lie ahead. Unless
        one of its trainings has had more, it is never below that of all it has served.
        """
        noise, served = self._private_sum.noise, self._served
        if noise is None:
            raise ValueError("there is no ε without noise: give the plan a GaussianNoise")
        served.wait()
        if served.was_differentiated:
            raise ValueError(
                "a derivative of this plan's rounds was taken, and it has no noise. If you neither "
                "publish it nor tune with it, train with a new plan"
            )
        # A training that was repeated exactly still has the ε of its own length.
        if served.repeated_noise and (rounds is None or rounds > served.span):
            raise ValueError(
                "this plan was given a `secret`, and has served the same noise twice, which "
                "cancels between two models. Leave `secret` out, or publish only one training"
            )
        if rounds is None:
            if is_tracing() or not served.rounds:
                raise ValueError(
                    "this plan has served no round yet. A traced round counts once it has run, and "
                    "a copy in another process counts its own. To look ahead, give `rounds`"
                )
            if served.took_over_unmarked:
                raise ValueError(
                    "this plan went on from a state that does not show what noise its rounds had. "
                    "Give `rounds`, and include those if they had this plan's noise and sampling"
                )
            found = self._of_all_served(delta, accountant)
            warn_of_large_delta(delta, self.population)
            return found
        asked = self.sampler().guarantee(noise, rounds=rounds, delta=delta, accountant=accountant)
        if served.rounds and rounds >= served.span:
            return max(asked, self._of_all_served(delta, accountant), key=lambda x: x.epsilon)
        if len(served.rounds) > rounds:
            log.warning(
                "This ε is for %d of the %d rounds that the plan has served. Leave `rounds` out "
                "for that of all.",
                *(rounds, len(served.rounds)),
            )
        return asked

    def _of_all_served(self, delta: float, accountant: str) -> "Guarantee":
        from fl_jax.privacy.accounting.accountant import account  # SciPy is slow to import.

        served, parameters = self._served, parameters_of(self)
        found = account(served.mechanisms(parameters), delta, accountant)
        if undrawn := served.undrawn:
            log.warning(
                "%d rounds had a cohort that this plan's sampler never drew, and count as if every "
                "client had been in it.",
                undrawn,
            )
        return dataclasses.replace(
            found,
            noise_multiplier=parameters.noise_multiplier,
            sigma=parameters.sigma,
            separation=parameters.separation,
            adjacency=adjacency(self.sampling, parameters.separation),
        )


def private_sum_with(
    cohort_size: float,
    clipping: Clipping | None = None,
    noise: Noise | None = None,
    drop_out: float = 0.0,
) -> PrivateSum:
    if not isinstance(noise, SkellamNoise):
        return GaussianSum(cohort_size, clipping, noise, drop_out)
    if isinstance(clipping, AdaptiveClip):
        raise ValueError(
            "the integers of Skellam noise are scaled to one bound: clip to a fixed one, or "
            "adapt it under Gaussian noise"
        )
    return ModularSum(cohort_size, clipping, noise, drop_out)


def private_sum_of(plan: PrivacyPlan) -> PrivateSum:
    """The round's part of a plan."""
    return plan._private_sum


def secret_of(plan: PrivacyPlan) -> DrawnSecret | bytes | None:
    """The plan's own, or the one that it was given."""
    return plan._drawn or plan.secret


def served_by(plan: PrivacyPlan) -> ServedRounds:
    return plan._served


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
