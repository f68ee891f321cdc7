"""Whose speech has shaped a model: its own clients', and that of the models before it."""

import dataclasses
from typing import Any, Self

from fl_jax.privacy.mechanism import Mechanism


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
            mechanism = None if use["mechanism"] is None else Mechanism(**use["mechanism"])
            earlier.append(SpeakerUse(use["run"], use["speakers"], mechanism, use["secret"]))
        flags = (content.get(key, False) for key in ("pretrained", "new_speakers"))
        return cls(content["speakers"], earlier, *flags)

    def overlapping(self) -> list[SpeakerUse]:
        """The earlier uses that count towards this run's ε."""
        own = set(self.speakers)

        def overlaps(use: SpeakerUse) -> bool:
            if use.speakers is None:
                return not self.new_speakers
            return not own.isdisjoint(use.speakers)

        return list(filter(overlaps, self.earlier))

    def scope(self) -> tuple[str, ...]:
        """What a statement of this run's ε has to add."""
        is_vouched = self.new_speakers and any(use.speakers is None for use in self.earlier)
        clauses = {
            "it covers the fine-tuning alone, not what the pretrained model has heard": (
                self.pretrained
            ),
            "it assumes that the exported starting model never used these speakers": is_vouched,
        }
        return tuple(clause for clause, holds in clauses.items() if holds)

    def reason_for_no_epsilon(self, sampling: str) -> str | None:
        for use in self.overlapping():
            if use.speakers is None:
                used = (
                    f"unless privacy.new_speakers=true vouches otherwise, the export {use.run} "
                    "may have used these speakers"
                )
            else:
                shared = len(set(use.speakers) & set(self.speakers))
                used = f"the starting model {use.run} used {shared:,} of these speakers"
            if use.mechanism is None:
                return f"{used} without a guarantee"
            if use.mechanism.sampling != sampling:
                return f"{used} with {use.mechanism.sampling} cohorts, whose adjacency differs"
        return None
