"""Whose speech has shaped a model: its own clients', and that of the models before it."""

import dataclasses
from typing import Any, Self

from fl_jax.privacy.mechanism import Mechanism


@dataclasses.dataclass(frozen=True)
class SpeakerUse:
    """Speakers who shaped a model or its tokenizer, through `mechanism` or in the clear.

    `secret` says whether the seed of that run was. It is None where that was not recorded.
    """

    run: str = dataclasses.field(compare=False)  # A folder may move.
    speakers: list[str]
    mechanism: Mechanism | None
    secret: bool | None = False


@dataclasses.dataclass(frozen=True)
class Lineage:
    """A run's speakers, and every use of speakers before its first round.

    It names people, so unlike the rest of the ledger it stays out of the checkpoints.
    """

    speakers: list[str]
    earlier: list[SpeakerUse]

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        earlier = []
        for use in content["earlier"]:
            mechanism = None if use["mechanism"] is None else Mechanism(**use["mechanism"])
            earlier.append(SpeakerUse(use["run"], use["speakers"], mechanism, use["secret"]))
        return cls(content["speakers"], earlier)

    def overlapping(self) -> list[SpeakerUse]:
        """The earlier uses that count towards this run's ε."""
        own = set(self.speakers)
        return [use for use in self.earlier if not own.isdisjoint(use.speakers)]

    def reason_for_no_epsilon(self, sampling: str) -> str | None:
        for use in self.overlapping():
            shared = len(set(use.speakers) & set(self.speakers))
            used = f"the starting model {use.run} used {shared:,} of these speakers"
            if use.mechanism is None:
                return f"{used} without a guarantee"
            if use.mechanism.sampling != sampling:
                return f"{used} with {use.mechanism.sampling} cohorts, whose adjacency differs"
        return None
