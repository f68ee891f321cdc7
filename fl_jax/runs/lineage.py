"""Whose speech has shaped a model: its own clients', and that of the models before it."""

import dataclasses
from typing import Any, Self

from fl_jax.privacy.mechanism import Mechanism, can_compose
from fl_jax.privacy.statement import FINE_TUNING, VOUCHED

_AFTER_AN_EXPORT = (
    ". Start from its run's folder, which knows them; or, only if no training behind it used any "
    "of them, set privacy.new_speakers=true"
)


@dataclasses.dataclass(frozen=True)
class SpeakerUse:
    """Speakers who shaped a model or its tokenizer, through `mechanism` or in the clear.

    `secret` says whether the seed of that run was. It is None where that was not recorded.
    `speakers` is None behind an export, which names nobody. That may have been anybody.
    """

    run: str = dataclasses.field(compare=False)  # A folder may move.
    speakers: list[str] | None
    mechanism: Mechanism | None
    secret: bool | None = False


@dataclasses.dataclass(frozen=True)
class Lineage:
    """A run's speakers, and every use of speakers before its first round.

    It names people, so unlike the rest of the ledger it stays out of the checkpoints.

    Attributes:
      pretrained: It goes back to a public model, and nobody can tell whom that has heard.
      new_speakers: The user vouches that no export behind this run has used its speakers.
    """

    speakers: list[str]
    earlier: list[SpeakerUse]
    pretrained: bool = False
    new_speakers: bool = False

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        earlier = []
        for use in content["earlier"]:
            mechanism = None if use["mechanism"] is None else Mechanism.from_json(use["mechanism"])
            earlier.append(SpeakerUse(use["run"], use["speakers"], mechanism, use["secret"]))
        flags = (content.get(key, False) for key in ("pretrained", "new_speakers"))
        return cls(content["speakers"], earlier, *flags)

    def overlapping(self) -> list[SpeakerUse]:
        """The earlier uses that count towards this run's ε."""
        own = set(self.speakers)

        def overlaps(use: SpeakerUse) -> bool:
            if use.speakers is None:
                # The very same number of speakers belies the user's word.
                is_same_size = use.mechanism is not None and use.mechanism.population == len(own)
                return is_same_size or not self.new_speakers
            return not own.isdisjoint(use.speakers)

        return list(filter(overlaps, self.earlier))

    def apart(self) -> list[SpeakerUse]:
        """The earlier uses that do not count."""
        counted = self.overlapping()
        return [use for use in self.earlier if use not in counted]

    def is_vouched(self) -> bool:
        """Whether ε rests on `new_speakers`."""
        return any(use.speakers is None for use in self.apart())

    def scope(self) -> tuple[str, ...]:
        """What a statement of this run's ε has to add."""
        holds = {FINE_TUNING: self.pretrained, VOUCHED: self.is_vouched()}
        return tuple(clause for clause in holds if holds[clause])

    def reason_for_no_epsilon(self, sampling: str) -> str | None:
        for use in self.overlapping():
            if use.speakers is None:
                used = f"the export {use.run} may have used these speakers"
                advice = _AFTER_AN_EXPORT
            else:
                shared = len(set(use.speakers) & set(self.speakers))
                used = f"the starting model {use.run} used {shared:,} of these speakers"
                advice = ""
            if use.mechanism is None:
                return f"{used} without a guarantee{advice}"
            if not can_compose(use.mechanism.sampling, sampling):
                cohorts = f"{use.mechanism.sampling} cohorts, whose adjacency differs"
                return f"{used} with {cohorts}{advice}"
        return None
