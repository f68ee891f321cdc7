"""What it cost to choose a run among others. A study writes it there, and into its heirs."""

import dataclasses
from typing import Any, Self

from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.runs.files import read_json, write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.lineage import SpeakerUse


@dataclasses.dataclass(frozen=True)
class Choice:
    """The winner tells of every training that it beat.

    Attributes:
      trials: It is the best of a secret number of trainings like itself, with this mean.
      uses: Whose speech decided for it or for a model behind it, beyond what its lineage holds.
      others: What those spent on the run's own speakers.
      secret: Whether all of that had secret seeds.
      scope: What a statement of ε has to add on account of `uses`.
      void: Why no ε covers the choice, if so.
    """

    trials: float | None = None
    uses: tuple[SpeakerUse, ...] = ()
    others: tuple[Mechanism, ...] = ()
    secret: bool | None = True
    scope: tuple[str, ...] = ()
    void: str | None = None

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(
            content["trials"],
            tuple(map(SpeakerUse.from_json, content["uses"])),
            tuple(map(Mechanism.from_json, content["others"])),
            content["secret"],
            tuple(content["scope"]),
            content["void"],
        )

    def mechanisms(self, own: tuple[Mechanism, ...]) -> tuple[Mechanism, ...]:
        """Of the choice together with the run's `own`, which come last."""
        return *self.others, *(dataclasses.replace(x, trials=self.trials) for x in own)


def read_choice(folder: RunFolder, is_trial: bool) -> Choice | None:
    if not folder.choice.exists():
        return Choice(void=Reason.NOT_CHOSEN) if is_trial else None
    names = [field.name for field in dataclasses.fields(Choice)]
    return Choice.from_json(read_json(folder.choice, *names))


def save_choice(folder: RunFolder, choice: Choice) -> None:
    write_json(folder.choice, dataclasses.asdict(choice))
