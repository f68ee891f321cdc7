"""The record of the rounds that a run has taken. Every ε of a run is read from it."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

from fl_jax.config.settings import Config, Extrapolate, Privacy
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting.accountant import Guarantee, account, epsilon_of
from fl_jax.privacy.accounting.calibration import calibrate
from fl_jax.privacy.accounting.caveats import Reason, Scope, with_search_counted
from fl_jax.privacy.accounting.mechanism import (
    MOST_NOISE,
    Mechanism,
    PrivacyParameters,
    adjacency,
    delta_within,
    warn_of_large_delta,
)
from fl_jax.privacy.accounting.statement import all_secret, rounded_up
from fl_jax.runs.ledger.lineage import Choice, Lineage, SpeakerUse

# A calibrated run ends within 1% of its target, so less than that is no budget to train on.
_SPENT_SHARE = 0.99
_KEY_OF_TERM = {
    "population": "the number of clients",
    "bound": "clipping.bound",
    "noise_multiplier": "privacy.noise_multiplier",
}

_account = functools.lru_cache(maxsize=1024)(account)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunGuarantee(Guarantee):
    """`secret_seed` says whether it holds against someone who knows the settings."""

    scope: tuple[str, ...]
    secret_seed: bool | None

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"scope": list(map(str, self.scope))}
        if not self.scope:
            del fields["scope"]
        return fields


@dataclasses.dataclass(frozen=True)
class NoGuarantee:
    """`particulars` are said in place of the reason's own words, and may name a folder."""

    parameters: PrivacyParameters
    reason: Reason
    particulars: str | None = None
    epsilon: None = None

    def __str__(self) -> str:
        return str(self.particulars or self.reason)

    def to_json(self) -> dict[str, Any]:
        """The keys of a guarantee, with those that describe the mechanism filled in."""
        parameters = self.parameters
        neighbours = adjacency(parameters.sampling, parameters.separation)
        return dict.fromkeys(field.name for field in dataclasses.fields(Guarantee)) | {
            "noise_multiplier": parameters.noise_multiplier,
            "sigma": parameters.sigma,
            "sampling": parameters.sampling,
            "adjacency": with_public_population(neighbours),
            "noise": parameters.correlation.kind,
            "separation": parameters.separation,
            "reason": str(self),
        }


def with_public_population(adjacency: str) -> str:
    """A run states its number of speakers and samples by it, so a removal would show in that."""
    return "zero-out" if adjacency == "add-remove" else adjacency


@dataclasses.dataclass(frozen=True)
class Ledger:
    """What a run has spent. Only its count of rounds ever changes, and that only grows.

    Attributes:
      parameters: The mechanism of every round, taken from the plan that the round was built with.
      speakers_are_clients: False under an IID partition.
      target: The ε that the run may not pass.
      secret_seed: The noise and the cohorts come from a secret, and not from `seed`.
      secret_check: Tells that secret from another, once the run has one.
      secrecy_recorded: False where only a file that users edit says that the seed was secret.
      inherited: What the starting models spent on the same speakers.
      composed_with: Those models' folders.
      inherited_secret: Whether all of them had secret seeds, as `all_secret` gives it.
      inherited_void: Why they or the corpus leave this run no ε, if so.
      scope: What each statement of ε has to add, on account of the corpus or starting models.
      rounds: The furthest round that has been written out.
      repeated_rounds, repeats: Stretches of rounds that were also taken with other noise, and what
        those add to ε. Only a run that `fl_jax.runs.upgrade` brought along has any.
      contradiction: How the run's records disagree about its rounds, if they do.
      choice: What it cost to choose this run among others, if a study did. A target leaves it out.
    """

    parameters: PrivacyParameters
    delta: float
    accountant: str = "pld"
    target: float | None = None
    speakers_are_clients: bool = True
    secret_seed: bool = False
    secret_check: str | None = None
    secrecy_recorded: bool = True
    inherited: tuple[Mechanism, ...] = ()
    composed_with: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    inherited_secret: bool | None = True
    inherited_void: str | None = None
    scope: tuple[str, ...] = ()
    rounds: int = 0
    repeated_rounds: tuple[int, ...] = ()
    repeats: tuple[Mechanism, ...] = ()
    contradiction: str | None = None
    choice: Choice | None = None

    @classmethod
    def blank(cls, config: Config, parameters: PrivacyParameters, lineage: Lineage) -> Self:
        """Before the first round. From then on, the ledger stands and the settings do not."""
        return cls(
            parameters,
            delta=config.privacy.delta_for(parameters.population),
            accountant=config.privacy.accountant,
            target=config.privacy.epsilon,
            speakers_are_clients=config.partition.kind == "speaker",
            secret_seed=config.privacy.secret_seed is not False,
        ).after(lineage)

    @property
    def is_noisy(self) -> bool:
        return self.parameters.noise_multiplier > 0

    @property
    def needs_secret(self) -> bool:
        return self.secret_seed and self.is_noisy

    @property
    def rounds_counted(self) -> int:
        return self.rounds + sum(self.repeated_rounds)

    def after(self, lineage: Lineage) -> Self:
        """With what the starting models have spent."""
        uses = lineage.overlapping()
        return dataclasses.replace(
            self,
            inherited=tuple(use.mechanism for use in uses if use.mechanism),
            composed_with=tuple(use.run for use in uses),
            inherited_secret=all_secret(use.secret for use in uses),
            inherited_void=lineage.reason_for_no_epsilon(self.parameters.sampling),
            scope=lineage.scope(),
        )

    def through(self, round_number: int) -> Self:
        """Once that round has been written out."""
        return dataclasses.replace(self, rounds=max(self.rounds, round_number))

    def with_parameters(self, parameters: PrivacyParameters) -> Self:
        """Refuses to go on with another mechanism than that of the rounds taken."""
        for name, then in vars(self.parameters).items():
            now = getattr(parameters, name)
            if self.parameters.noise_multiplier and then is not None and now != then:
                raise UsageError(
                    f"This run took its rounds with {_KEY_OF_TERM.get(name, name)} at {then}, and "
                    f"it is now {now}.\nUndo that to resume, or choose another `out`."
                )
        return dataclasses.replace(self, parameters=parameters)

    def is_same_run(self, other: "Ledger") -> bool:
        def lasting(ledger: Ledger) -> tuple[object, ...]:
            parameters = dataclasses.replace(ledger.parameters, bound=None)
            asked = (ledger.delta, ledger.accountant, ledger.target, ledger.secret_seed)
            return parameters, asked, ledger.speakers_are_clients, ledger.inherited

        secrets = {self.secret_check, other.secret_check} - {None}
        return lasting(self) == lasting(other) and len(secrets) < 2

    def own_mechanisms(self, rounds: int, trials: float | None = None) -> tuple[Mechanism, ...]:
        own = (*self.repeats, self.parameters.mechanism(max(rounds, 1)))
        return tuple(dataclasses.replace(mechanism, trials=trials) for mechanism in own)

    def uses_of(self, speakers: list[str], run: str, rounds: int) -> list[SpeakerUse]:
        """What this run's own rounds hand on to one that starts from it after `rounds`."""
        is_private = self.is_noisy and self.speakers_are_clients
        choice, secret = self.choice or Choice(), self._own_secrecy()
        if not is_private or self.contradiction or choice.void:
            return [SpeakerUse(run, speakers, None, secret)]
        own = self.own_mechanisms(rounds, choice.trials)
        return [SpeakerUse(run, speakers, x, secret) for x in own]

    def guarantee(self, rounds: int) -> RunGuarantee | NoGuarantee:
        """For the weights after that round."""
        return self._guarantee(rounds, Choice(), self.scope)

    def if_published(self) -> RunGuarantee | NoGuarantee:
        """All that the run's model tells of its speakers, which includes that it was chosen."""
        choice = self.choice or Choice()
        scope = with_search_counted((*self.scope, *choice.scope))
        return self._guarantee(self.rounds, choice, scope)

    def summary(self, larger: Extrapolate) -> dict[str, Any]:
        """The JSON for all that has been written out.

        Apart from that, `chosen` adds a study's choice of the run, and `extrapolated` is `larger`.
        """
        with users_mistake():
            found = self.guarantee(self.rounds)
            if isinstance(found, NoGuarantee):
                return found.to_json()
            more: dict[str, Any] = {"rounds_counted": self.rounds_counted}
            more["composed_with"] = list(self.composed_with)
            if self.choice and self.choice.void != Reason.NOT_CHOSEN:
                scope = tuple(x for x in self.scope if x != Scope.SEARCHED)
                found = dataclasses.replace(found, scope=scope)
                more["chosen"] = self.if_published().to_json()
            if larger.population and larger.cohort_size:
                more["extrapolated"] = self._extrapolated(**dataclasses.asdict(larger))
        return found.to_json() | more

    def warn_of_large_deltas(self, larger: Extrapolate) -> None:
        summary = self.summary(larger)
        if summary["epsilon"] is not None:
            warn_of_large_delta(self.delta, self.parameters.population)
        if extrapolated := summary.get("extrapolated"):
            warn_of_large_delta(extrapolated["delta"], extrapolated["population"])

    def _guarantee(
        self, rounds: int, choice: Choice, scope: Sequence[str]
    ) -> RunGuarantee | NoGuarantee:
        if not self.is_noisy:
            return NoGuarantee(self.parameters, Reason.NO_NOISE)
        if void := self._void(choice):
            return void
        mechanisms = (*self.inherited, *choice.others, *self.own_mechanisms(rounds, choice.trials))
        found = _account(mechanisms, self.delta, self.accountant)
        found = dataclasses.replace(found, adjacency=with_public_population(found.adjacency))
        return RunGuarantee(
            **vars(found),
            scope=tuple(scope),
            secret_seed=all_secret([self._own_secrecy(), self.inherited_secret, choice.secret]),
        )

    def _extrapolated(
        self, population: int, cohort_size: int, delta: float | None
    ) -> dict[str, Any]:
        """The guarantee of as many rounds, at the same σ_DP, in a larger Poisson deployment."""
        if self.parameters.correlation.kind != "independent":
            raise UsageError("extrapolate is for independent noise alone: set its keys to null.")
        z = self.parameters.sigma * cohort_size
        larger = Mechanism(population, cohort_size, z, self.rounds)
        found = _account((larger,), delta or delta_within(population, self.delta), self.accountant)
        sizes = {"population": population, "cohort_size": cohort_size, "rounds": self.rounds}
        scope = {"scope": list(map(str, self.scope))} if self.scope else {}
        return dataclasses.asdict(found) | sizes | scope

    def noise_for(self, settings: Privacy, rounds: int) -> float:
        """z, from whichever form of it is set. For a target ε, about the least that meets it."""
        if (target := settings.epsilon) is None:
            sigma = settings.sigma or 0.0
            return settings.noise_multiplier or sigma * self.parameters.cohort_size
        if void := self._void(Choice()):
            raise UsageError(f"privacy.epsilon cannot be met: {void}.")
        spent = epsilon_of(self.inherited, self.delta, self.accountant)[0] if self.inherited else 0
        if spent >= _SPENT_SHARE * target:
            raise UsageError(
                f"privacy.epsilon={target:g} is unreachable: the starting model has already spent "
                f"ε = {rounded_up(spent)} on these speakers. A target covers both, so raise it."
            )
        with users_mistake("privacy."):
            asked = (target, self.delta, self.accountant)
            z = calibrate(self.parameters, rounds, *asked, self.inherited).noise_multiplier
        if z >= MOST_NOISE:
            raise UsageError(
                f"privacy.epsilon={target:g} needs a noise multiplier of {MOST_NOISE:g}, with "
                "which nothing is learnt. Raise it."
            )
        return z

    def check(self, rounds: int, out: str) -> None:
        """Refuses to go on to `rounds` if that cannot be accounted for, or passes the target."""
        with users_mistake():
            epsilon = self.guarantee(max(self.rounds, rounds)).epsilon
        if self.target is None or epsilon is None or epsilon <= self.target:
            return
        affordable = bisect.bisect(
            range(1, rounds), self.target, key=lambda n: self.guarantee(n).epsilon or 0
        )
        raise UsageError(
            f"rounds={rounds} would take ε to {rounded_up(epsilon)}, past privacy.epsilon="
            f"{self.target:g}. The most that it can take is rounds={affordable} out={out}"
        )

    def _own_secrecy(self) -> bool | None:
        return None if self.secret_seed and not self.secrecy_recorded else self.secret_seed

    def _void(self, choice: Choice) -> NoGuarantee | None:
        """What leaves the run no ε, whatever its noise."""
        if not self.speakers_are_clients:
            return NoGuarantee(self.parameters, Reason.IID)
        for words, reason in (
            (self.contradiction, Reason.CONTRADICTION),
            (self.inherited_void, Reason.STARTING_MODEL),
            (choice.void, Reason.UNCOVERED_CHOICE),
        ):
            if words:
                return NoGuarantee(self.parameters, Reason.of_stored(words, reason), words)
        return None
