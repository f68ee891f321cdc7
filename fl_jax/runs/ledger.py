"""A run's own ε: what it spent, and what its seed models had spent on the same speakers."""

import bisect
import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any, Self

from fl_jax.config.files import load_config
from fl_jax.config.settings import Config
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting import ADJACENCY, Guarantee, Mechanism, account
from fl_jax.privacy.calibration import calibrate
from fl_jax.privacy.guarantee import warn_of_large_delta
from fl_jax.privacy.statement import rounded_up
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.folder import RunFolder, write_json

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Use:
    """Speakers who shaped a model or its tokenizer, through `mechanism` or in the clear."""

    run: str
    speakers: list[str]
    mechanism: Mechanism | None
    secret: bool = False


class Ledger:
    """The account of one run.

    Attributes:
      earlier: Every use of speakers before this run's first round.
      noise_multiplier: Fixed at the start, and kept when the run is extended. 0 is no noise.
      lost_rounds: Rounds that were written out, lost in a kill, and taken again with other noise.
    """

    def __init__(
        self,
        config: Config,
        speakers: list[str],
        earlier: Sequence[Use],
        noise_multiplier: float | None = None,
        lost_rounds: int = 0,
    ) -> None:
        self.config, self.speakers = config, speakers
        self.earlier, self.lost_rounds = list(earlier), lost_rounds
        own = set(speakers)
        self._overlapping = [use for use in earlier if not own.isdisjoint(use.speakers)]
        self._spent = [use.mechanism for use in self._overlapping if use.mechanism]
        self.noise_multiplier = self._noise() if noise_multiplier is None else noise_multiplier

    @classmethod
    def load(cls, folder: RunFolder, config: Config) -> Self:
        stored = json.loads(folder.ledger.read_bytes())
        earlier = [
            Use(**use | {"mechanism": use["mechanism"] and Mechanism(**use["mechanism"])})
            for use in stored["earlier"]
        ]
        return cls(
            config, stored["speakers"], earlier, stored["noise_multiplier"], stored["lost_rounds"]
        )

    def save(self, folder: RunFolder) -> None:
        content = {
            "noise_multiplier": self.noise_multiplier,
            "lost_rounds": self.lost_rounds,
            "speakers": self.speakers,
            "earlier": [dataclasses.asdict(use) for use in self.earlier],
        }
        write_json(folder.ledger, content)

    def uses(self, rounds: int) -> list[Use]:
        """What a run that starts from this one's weights after `rounds` rounds inherits."""
        protected = self.noise_multiplier and self.config.partition.kind == "speaker"
        mechanism = self._mechanism(rounds, self.noise_multiplier) if protected else None
        own = Use(str(self.config.out), self.speakers, mechanism, self.config.privacy.secret_seed)
        return [*self.earlier, own]

    def guarantee(self, rounds: int) -> dict[str, Any]:
        """The fields of a `Guarantee`. Where there is none, ε is None beside a `reason`."""
        settings, sampling = self.config.privacy, self.config.cohort_sampling
        if reason := self._reason_for_none():
            return dict.fromkeys(field.name for field in dataclasses.fields(Guarantee)) | {
                "noise_multiplier": self.noise_multiplier,
                "sigma": self.noise_multiplier / self.config.cohort_size,
                "sampling": sampling,
                "adjacency": ADJACENCY[sampling],
                "reason": reason,
            }
        mechanisms = [*self._spent, self._mechanism(rounds, self.noise_multiplier)]
        return dataclasses.asdict(account(mechanisms, settings.delta, settings.accountant))

    def summary(self, rounds: int) -> dict[str, Any]:
        """`guarantee`, with what it includes, and apart from it any extrapolation."""
        summary, deployment = self.guarantee(rounds), self.config.extrapolate
        if summary["epsilon"] is None:
            return summary
        summary["rounds_counted"] = rounds + self.lost_rounds
        summary["composed_with"] = [use.run for use in self._overlapping]
        if deployment.population and deployment.cohort_size:
            larger = Mechanism(
                deployment.population,
                deployment.cohort_size,
                summary["sigma"] * deployment.cohort_size,
                rounds,
            )
            delta = deployment.delta or summary["delta"]
            found = account([larger], delta, self.config.privacy.accountant)
            summary["extrapolated"] = dataclasses.asdict(found) | dataclasses.asdict(larger)
        return summary

    def check(self, rounds: int) -> None:
        """Refuses to go on to `rounds` if that cannot be accounted for, or passes the target."""
        with users_mistake():
            summary = self.summary(rounds)
        _warn_of_large_deltas(summary, len(self.speakers))
        if self.config.privacy.secret_seed and not all(use.secret for use in self._overlapping):
            log.warning("A seed model used these speakers with a known `seed`, so known noise.")
        target = self.config.privacy.epsilon
        if target is None or (epsilon := summary["epsilon"]) <= target:
            return
        affordable = bisect.bisect(
            range(1, rounds), target, key=lambda n: self.guarantee(n)["epsilon"]
        )
        lost = f", counting {self.lost_rounds} lost in a kill" if self.lost_rounds else ""
        raise UsageError(
            f"rounds={rounds} would take ε to {rounded_up(epsilon)}{lost}, past privacy.epsilon="
            f"{target:g}. The most that it can take is rounds={affordable} out={self.config.out}"
        )

    def _mechanism(self, rounds: int, noise_multiplier: float) -> Mechanism:
        return Mechanism(
            len(self.speakers),
            self.config.cohort_size,
            noise_multiplier,
            rounds + self.lost_rounds,
            self.config.cohort_sampling,
        )

    def _noise(self) -> float:
        config, settings = self.config, self.config.privacy
        if settings.epsilon is None:
            return settings.noise_multiplier or (settings.sigma or 0.0) * config.cohort_size
        if reason := self._reason_for_none():
            raise UsageError(f"privacy.epsilon cannot be met: {reason}.")
        with users_mistake("privacy."):
            return calibrate(
                lambda z: [*self._spent, self._mechanism(config.rounds, z)],
                settings.epsilon,
                settings.delta,
                settings.accountant,
            ).noise_multiplier

    def _reason_for_none(self) -> str | None:
        if not self.config.privacy.noisy:
            return "no noise"
        if self.config.partition.kind == "iid":
            return "under an IID partition, one speaker feeds many clients"
        for use in self._overlapping:
            shared = len(set(use.speakers) & set(self.speakers))
            seed = f"the seed {use.run} used {shared:,} of these speakers"
            if use.mechanism is None:
                return f"{seed} without a guarantee"
            if use.mechanism.sampling != self.config.cohort_sampling:
                return f"{seed} with {use.mechanism.sampling} cohorts, whose adjacency differs"
        return None


def own_guarantee(run: str) -> dict[str, Any]:
    """The guarantee of all that a run has written so far."""
    folder, ledger = _opened(run)
    if not (rounds := max([folder.last_logged_round(), *saved_rounds(folder.checkpoints)])):
        raise UsageError(f"{run} has not taken a round yet.")
    summary = ledger.summary(rounds)
    _warn_of_large_deltas(summary, len(ledger.speakers))
    return summary


def accounting_settings(run: str) -> dict[str, Any]:
    """A run's settings, under the names that `privacy_guarantee` gives them."""
    _, ledger = _opened(run)
    config, noise = ledger.config, ledger.noise_multiplier
    return {
        "population": len(ledger.speakers),
        "cohort_size": config.cohort_size,
        "rounds": config.rounds,
        "delta": config.privacy.delta,
        "sampling": config.cohort_sampling,
        "accountant": config.privacy.accountant,
    } | ({"sigma": noise / config.cohort_size} if noise else {})


def _warn_of_large_deltas(summary: dict[str, Any], population: int) -> None:
    if summary["epsilon"] is not None:
        warn_of_large_delta(summary["delta"], population)
    if larger := summary.get("extrapolated"):
        warn_of_large_delta(larger["delta"], larger["population"])


def _opened(run: str) -> tuple[RunFolder, Ledger]:
    folder = RunFolder(run)
    folder.read_record()
    return folder, Ledger.load(folder, load_config(folder.config))
