"""The record of the rounds that a run has taken. Every ε of a run is read from it."""

import bisect
import dataclasses
import functools
from typing import Any, Self

from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting import Guarantee, account
from fl_jax.privacy.calibration import calibrate
from fl_jax.privacy.mechanism import MOST_NOISE, Mechanism, Terms, adjacency
from fl_jax.privacy.statement import all_secret, rounded_up
from fl_jax.runs.lineage import Lineage, SpeakerUse

IID = "under an IID partition, one speaker feeds many clients"

# A calibrated run ends within 1% of its target, so less than that is no budget to train on.
_SPENT_SHARE = 0.99
_KEY_OF_TERM = {
    "population": "the number of clients",
    "bound": "clipping.bound",
    "noise_multiplier": "privacy.noise_multiplier",
}

_account = functools.lru_cache(maxsize=1024)(account)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """What a run has spent. Only its counts of rounds ever change, and their sum only grows.

    Attributes:
      terms: The mechanism of every round, taken from the plan that the round was built with.
      speakers_are_clients: False under an IID partition.
      target: The ε that the run may not pass.
      secret_seed: The noise and the cohorts came from the system's entropy.
      secrecy_recorded: False where only a config.yaml of format 1 says so.
      inherited: What the starting models spent on the same speakers.
      composed_with: Those models' folders.
      inherited_secret: Whether all of them had secret seeds, as `all_secret` gives it.
      inherited_void: Why they leave this run no ε, if they do not.
      scope: What each statement of ε has to add, on account of the corpus or starting models.
      rounds: The furthest round that has been written out.
      lost_rounds: Rounds that were written out, lost in a kill, and taken again with other noise.
      lost_stretches: How many of those each kill lost. Formats 1 and 2 lack it, and do not need it.
      contradiction: For a run of format 1 alone: how its records disagree with its config.yaml.
    """

    terms: Terms
    delta: float
    accountant: str = "pld"
    target: float | None = None
    speakers_are_clients: bool = True
    secret_seed: bool = False
    secrecy_recorded: bool = True
    inherited: tuple[Mechanism, ...] = ()
    composed_with: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    inherited_secret: bool | None = True
    inherited_void: str | None = None
    scope: tuple[str, ...] = ()
    rounds: int = 0
    lost_rounds: int = 0
    lost_stretches: tuple[int, ...] = ()
    contradiction: str | None = None

    def after(self, lineage: Lineage) -> Self:
        """With what the starting models have spent."""
        uses = lineage.overlapping()
        return dataclasses.replace(
            self,
            inherited=tuple(use.mechanism for use in uses if use.mechanism),
            composed_with=tuple(use.run for use in uses),
            inherited_secret=all_secret(use.secret for use in uses),
            inherited_void=lineage.reason_for_no_epsilon(self.terms.sampling),
            scope=lineage.scope(),
        )

    def through(self, round_number: int) -> Self:
        """Once that round has been written out."""
        return dataclasses.replace(self, rounds=max(self.rounds, round_number))

    def resumed_at(self, round_number: int) -> Self:
        """A known seed repeats the later rounds as they were. A secret one spends them again."""
        if not self.secret_seed or round_number >= self.rounds:
            return self.through(round_number)
        lost = (*self._lost(), self.rounds - round_number)
        return dataclasses.replace(
            self, rounds=round_number, lost_rounds=sum(lost), lost_stretches=lost
        )

    def with_terms(self, terms: Terms) -> Self:
        """Refuses to go on with another mechanism than that of the rounds taken."""
        for name, then in vars(self.terms).items():
            now = getattr(terms, name)
            # Format 1 did not record the bound.
            if self.terms.noise_multiplier and then is not None and now != then:
                raise UsageError(
                    f"This run took its rounds with {_KEY_OF_TERM.get(name, name)} at {then}, and "
                    f"it is now {now}.\nUndo that to resume, or choose another `out`."
                )
        return dataclasses.replace(self, terms=terms)

    def is_same_run(self, other: "Ledger") -> bool:
        def lasting(ledger: Ledger) -> Ledger:
            terms = dataclasses.replace(ledger.terms, bound=None)  # Format 1 lacks it.
            return dataclasses.replace(
                ledger, terms=terms, rounds=0, lost_rounds=0, lost_stretches=()
            )

        return lasting(self) == lasting(other)

    def use_of(self, speakers: list[str], run: str, rounds: int) -> SpeakerUse:
        """What a run inherits that starts from this one's weights after `rounds` rounds."""
        is_private = self.terms.noise_multiplier > 0 and self.speakers_are_clients
        if not is_private or self.contradiction:
            return SpeakerUse(run, speakers, None, self._own_secrecy())
        mechanism = self.terms.mechanism(rounds, self._lost())
        return SpeakerUse(run, speakers, mechanism, self._own_secrecy())

    def guarantee(self, rounds: int) -> dict[str, Any]:
        """The fields of a `Guarantee`, for the weights after that round.

        `secret_seed` says whether it holds against someone who knows the settings. Where there is
        no guarantee, ε is None beside a `reason`.
        """
        terms = self.terms
        reason = self._reason_for_none() if terms.noise_multiplier else "no noise"
        if reason is not None:
            return dict.fromkeys(field.name for field in dataclasses.fields(Guarantee)) | {
                "noise_multiplier": terms.noise_multiplier,
                "sigma": terms.noise_multiplier / terms.cohort_size,
                "sampling": terms.sampling,
                "adjacency": adjacency(terms.sampling, terms.separation),
                "noise": terms.correlation.kind,
                "separation": terms.separation,
                "reason": reason,
            }
        mechanisms = (*self.inherited, terms.mechanism(rounds, self._lost()))
        found = dataclasses.asdict(_account(mechanisms, self.delta, self.accountant))
        if self.scope:
            found["scope"] = list(self.scope)
        return found | {"secret_seed": all_secret([self._own_secrecy(), self.inherited_secret])}

    def summary(self) -> dict[str, Any]:
        """The guarantee of all that has been written out, with what it includes."""
        found = self.guarantee(self.rounds)
        if found["epsilon"] is None:
            return found
        return found | {
            "rounds_counted": self.rounds + self.lost_rounds,
            "composed_with": list(self.composed_with),
        }

    def extrapolated(
        self, population: int, cohort_size: int, delta: float | None
    ) -> dict[str, Any]:
        """The guarantee of as many rounds, at the same σ_DP, in a larger Poisson deployment."""
        if self.terms.correlation.kind != "independent":
            raise UsageError("extrapolate has no ε for correlated noise: set its keys to null.")
        sigma = self.terms.noise_multiplier / self.terms.cohort_size
        larger = Mechanism(population, cohort_size, sigma * cohort_size, self.rounds)
        found = _account((larger,), delta or self.delta, self.accountant)
        sizes = {"population": population, "cohort_size": cohort_size, "rounds": self.rounds}
        scope = {"scope": list(self.scope)} if self.scope else {}
        return dataclasses.asdict(found) | sizes | scope

    def noise_for(self, target: float, rounds: int) -> float:
        """About the least multiplier with which `rounds` rounds stay within `target`."""
        if reason := self._reason_for_none():
            raise UsageError(f"privacy.epsilon cannot be met: {reason}.")
        spent = (
            _account(self.inherited, self.delta, self.accountant).epsilon if self.inherited else 0
        )
        if spent >= _SPENT_SHARE * target:
            raise UsageError(
                f"privacy.epsilon={target:g} is unreachable: the starting model has already spent "
                f"ε = {rounded_up(spent)} on these speakers. A target covers both, so raise it."
            )

        def mechanisms(z: float) -> list[Mechanism]:
            terms = dataclasses.replace(self.terms, noise_multiplier=z)
            return [*self.inherited, terms.mechanism(rounds)]

        with users_mistake("privacy."):
            z = calibrate(mechanisms, target, self.delta, self.accountant).noise_multiplier
        if z >= MOST_NOISE:
            raise UsageError(
                f"privacy.epsilon={target:g} needs a noise multiplier of {MOST_NOISE:g}, with "
                "which nothing is learnt. Raise it."
            )
        return z

    def check(self, rounds: int, out: str) -> None:
        """Refuses to go on to `rounds` if that cannot be accounted for, or passes the target."""
        with users_mistake():
            epsilon = self.through(rounds).summary()["epsilon"]
        if self.target is None or epsilon is None or epsilon <= self.target:
            return
        affordable = bisect.bisect(
            range(1, rounds), self.target, key=lambda n: self.guarantee(n)["epsilon"]
        )
        lost = f", counting {self.lost_rounds} lost in a kill" if self.lost_rounds else ""
        raise UsageError(
            f"rounds={rounds} would take ε to {rounded_up(epsilon)}{lost}, past privacy.epsilon="
            f"{self.target:g}. The most that it can take is rounds={affordable} out={out}"
        )

    def _lost(self) -> tuple[int, ...]:
        return self.lost_stretches or ((self.lost_rounds,) if self.lost_rounds else ())

    def _own_secrecy(self) -> bool | None:
        return None if self.secret_seed and not self.secrecy_recorded else self.secret_seed

    def _reason_for_none(self) -> str | None:
        if not self.speakers_are_clients:
            return IID
        return self.contradiction or self.inherited_void
