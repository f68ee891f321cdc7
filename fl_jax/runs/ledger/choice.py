"""What it cost to choose a run among others. A study writes it into the run that it chose."""

import dataclasses

from fl_jax.accounting.mechanism import Mechanism
from fl_jax.runs.files import read_json, write_json
from fl_jax.runs.folder import RunFolder

NOT_CHOSEN = (
    "it is a trial of a random search that has not chosen it. If it is the best, run the same "
    "`fl-jax sweep` again"
)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The winner tells of every training that it beat.

    Attributes:
      trials: It is the best of a secret number of trainings like itself, with this mean.
      others: The trainings whose scores decided for it, or for its settings.
      secret: Whether all of those had secret seeds.
      same_speakers: Whether they had the run's own speakers.
      void: Why no ε covers the choice, if so.
    """

    trials: float | None = None
    others: tuple[Mechanism, ...] = ()
    secret: bool | None = True
    same_speakers: bool = True
    void: str | None = None

    def mechanisms(self, own: tuple[Mechanism, ...]) -> tuple[Mechanism, ...]:
        """Of the choice together with the run's `own`, which come last."""
        return *self.others, *(dataclasses.replace(x, trials=self.trials) for x in own)


def read_choice(folder: RunFolder, is_trial: bool) -> Choice | None:
    if not folder.choice.exists():
        return Choice(void=NOT_CHOSEN) if is_trial else None
    names = [field.name for field in dataclasses.fields(Choice)]
    content = read_json(folder.choice, *names)
    content["others"] = tuple(map(Mechanism.from_json, content["others"]))
    return Choice(**{name: content[name] for name in names})


def save_choice(folder: RunFolder, choice: Choice) -> None:
    write_json(folder.choice, dataclasses.asdict(choice))
