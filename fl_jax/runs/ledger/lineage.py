"""Whose speech has shaped a model: its clients', earlier models', and that which chose it."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Self

from fl_jax.data_prep.speakers.split_people import stem
from fl_jax.privacy.accounting.caveats import Reason, Scope
from fl_jax.privacy.accounting.mechanism import Mechanism, can_compose

_STARTING_MODEL = "the starting model"
_WITHOUT_NAMES = (
    ". In place of an export, start from its run's folder, which knows them; or, only if no "
    "training behind it used any of them, set privacy.new_speakers=true"
)


@dataclasses.dataclass(frozen=True)
class SpeakerUse:
    """Speakers who shaped a model or its tokenizer, through `mechanism` or in the clear.

    `secret` says whether the seed of that run was. It is None where that was not recorded.
    `speakers` is None where it may have been anybody, as behind an export.
    `aliases` and `looks_split` are as in that run's `Lineage`. `shaped` is what they went into.
    `canaries` is how many of the mechanism's population were made up.
    """

    run: str = dataclasses.field(compare=False)  # A folder may move.
    speakers: list[str] | None
    mechanism: Mechanism | None
    secret: bool | None = False
    aliases: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    looks_split: bool = dataclasses.field(default=False, compare=False)
    shaped: str = dataclasses.field(default=_STARTING_MODEL, compare=False)
    canaries: int = dataclasses.field(default=0, compare=False)

    def names(self) -> set[str]:
        """All by which another corpus may know these speakers."""
        stems = map(stem, self.speakers or ()) if self.looks_split else ()
        return {*(self.speakers or ()), *self.aliases, *stems}


@dataclasses.dataclass(frozen=True)
class Lineage:
    """A run's speakers, and every use of speakers before its first round.

    It names people, so unlike the rest of the ledger it stays out of the checkpoints.

    Attributes:
      pretrained: It goes back to a public model, and nobody can tell whom that has heard.
      new_speakers: The user vouches that no use without names was of its speakers.
      aliases: The speaker behind each other name that the corpus's source had for them.
      looks_split: One person seems to have several of these names.
      unnamed: The corpus has no speakers, and utterances stand in for them.
      searched: The run is a trial of a random search.
      are_browsers: The names are Common Voice's, which a person gets for each browser.
    """

    speakers: list[str]
    earlier: list[SpeakerUse]
    pretrained: bool = False
    new_speakers: bool = False
    aliases: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    looks_split: bool = dataclasses.field(default=False, compare=False)
    unnamed: bool = False
    searched: bool = False
    are_browsers: bool = dataclasses.field(default=False, compare=False)

    def described(self, own: SpeakerUse) -> SpeakerUse:
        """This run's own use, with what a later run must know of its speakers."""
        if self.unnamed:
            return SpeakerUse(own.run, None, None, own.secret)
        mechanism = None if self.looks_split else own.mechanism
        canaries = mechanism.population - len(self.speakers) if mechanism else 0
        known = (own.run, own.speakers, mechanism, own.secret, self.aliases, self.looks_split)
        return SpeakerUse(*known, canaries=canaries)

    def names(self) -> set[str]:
        """All that this run's speakers have."""
        return {*self.speakers, *self.aliases}

    def overlaps(self, use: SpeakerUse) -> bool:
        """Whether that use may have been of any of this run's speakers."""
        if use.speakers is None:
            # The very same number of speakers belies the user's word.
            size = use.mechanism.population - use.canaries if use.mechanism else None
            return size == len(self.speakers) or not self.new_speakers
        return not self.names().isdisjoint(use.names())

    def overlapping(self) -> list[SpeakerUse]:
        """The earlier uses that count towards this run's ε."""
        return list(filter(self.overlaps, self.earlier))

    def facing(self, uses: Iterable[SpeakerUse]) -> Self:
        """With these in place of its earlier uses. Nobody has vouched for them."""
        return dataclasses.replace(self, earlier=list(uses), new_speakers=False)

    def apart(self) -> list[SpeakerUse]:
        """The earlier uses that do not count."""
        counted = self.overlapping()
        return [use for use in self.earlier if use not in counted]

    def scope(self) -> tuple[str, ...]:
        """What a statement of this run's ε has to add."""
        public = {use.shaped for use in self.apart() if use.speakers and use.mechanism is None}
        holds = {
            Scope.FINE_TUNING: self.pretrained,
            Scope.SEARCHED: self.searched,
            Scope.WHILE_HIDDEN: any(x.mechanism and x.mechanism.trials for x in self.overlapping()),
            Scope.BROWSER: self.are_browsers,
            Scope.VOUCHED: any(use.speakers is None for use in self.apart()),
            f"{Scope.PUBLIC}, for {' and '.join(sorted(public))}": bool(public),
        }
        return tuple(clause for clause in holds if holds[clause])

    def reason_for_no_epsilon(self, sampling: str) -> str | None:
        if self.unnamed or self.looks_split:
            return Reason.UNNAMED if self.unnamed else Reason.LOOKS_SPLIT
        for use in self.overlapping():
            if use.speakers is None:
                used = f"the starting model {use.run} may have used these speakers"
                advice = _WITHOUT_NAMES
            else:
                people = {self.aliases.get(name, name) for name in use.names()}
                shared = len(people.intersection(self.speakers))
                used = f"the starting model {use.run} used {shared:,} of these speakers"
                advice = "" if use.shaped == _STARTING_MODEL else f", for {use.shaped}"
            if use.mechanism is None:
                return f"{used} without a guarantee{advice}"
            if _joins(self.aliases, use.speakers or ()):
                return f"{used}, and counted some of them as several people"
            if _joins(use.aliases, self.speakers):
                return f"{used}, and knew some of them to be one person"
            if not can_compose(use.mechanism.sampling, sampling):
                cohorts = f"{use.mechanism.sampling} cohorts, whose adjacency differs"
                return f"{used} with {cohorts}{advice}"
        return None


@dataclasses.dataclass(frozen=True)
class Choice:
    """What it cost a study to choose a run, or one behind it. A winner tells of all that it beat.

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


def _joins(aliases: Mapping[str, str], names: Iterable[str]) -> bool:
    """Whether two of these names are known to be one person's."""
    people = collections.Counter(aliases.get(name, name) for name in names)
    return any(count > 1 for count in people.values())
