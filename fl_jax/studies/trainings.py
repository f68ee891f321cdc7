"""A study's record of every training that it has begun, which outlives a run's folder."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from fl_jax.data.recordings import Recordings, same_in
from fl_jax.errors import UsageError
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.privacy.secrecy import check_value, unshared_secret
from fl_jax.runs.files import DamagedFile, from_json, read_json, write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.lineage import Choice, Lineage, SpeakerUse
from fl_jax.runs.sources.stored_model import digest_at
from fl_jax.runs.start_files import (
    add_recordings,
    load_recordings,
    read_secret,
    require_own_secret,
    save_secret,
)
from fl_jax.runs.stored_run import StoredRun

CHOICE = "the choice of settings"

_FILE, _RECORDINGS = ".trainings.json", ".heard"


@dataclasses.dataclass(frozen=True)
class Training:
    """What a run spends, once it has taken all its rounds.

    Attributes:
      folder: Within the study's.
      own: Empty if it has no guarantee.
      start, model: The digests of its starting model and, once it has finished, of its own.
      reached: The rounds that it has taken.
      rounds: Those after which it had that model.
      arm, point: Where it was a point of `tune`: of which arm, and which one.
      rivals, choice: Where `tune` chose it: the trainings that it beat, and all else that decided.
    """

    folder: str
    lineage: Lineage
    own: tuple[Mechanism, ...]
    secret: bool | None
    start: str | None
    reached: int
    model: str | None = None
    rounds: int | None = None
    arm: str | None = None
    point: str | None = None
    rivals: tuple[str, ...] = ()
    choice: Choice | None = None

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        # One that diverged has stopped early, and counts as the whole run that it could have been.
        ledger = dataclasses.replace(run.ledger.through(run.recorded.rounds), choice=None)
        uses = ledger.uses_of(run.lineage.speakers, "", ledger.rounds)
        earlier = [dataclasses.replace(use, run="") for use in run.lineage.earlier]
        return cls(
            folder=_folder_of(run),
            lineage=dataclasses.replace(run.lineage, earlier=earlier),
            own=tuple(use.mechanism for use in uses if use.mechanism),
            secret=uses[0].secret,
            start=run.record["sources"].get("init_from"),
            reached=run.ledger.rounds,
        )

    @property
    def is_trial(self) -> bool:
        return self.lineage.searched

    def use(self, mechanism: Mechanism | None) -> SpeakerUse:
        own = SpeakerUse(self.folder, self.lineage.speakers, mechanism, self.secret)
        return dataclasses.replace(self.lineage.described(own), shaped=CHOICE)

    def own_uses(self) -> list[SpeakerUse]:
        """A trial has a guarantee only as the best of its search."""
        trials = self.choice.trials if self.choice else None
        if not self.own or (self.is_trial and not trials):
            return [self.use(None)]
        return [self.use(dataclasses.replace(x, trials=trials)) for x in self.own]

    def public_uses(self) -> list[SpeakerUse]:
        """Those before its first round that have no guarantee."""
        public = (use for use in self.lineage.earlier if use.mechanism is None)
        return [dataclasses.replace(use, run=self.folder) for use in public]


@dataclasses.dataclass
class Trainings:
    """Change it only under the study's lock.

    Attributes:
      by_name: A run that is trained again in the same folder has another secret, and so another
        name. Without a secret it is the same model, if its speakers, noise and start are.
      secret_check: Of the secret from which the study's searches were drawn.
      is_older: A release without this record began the study.
    """

    out: Path
    by_name: dict[str, Training] = dataclasses.field(default_factory=dict)
    secret_check: str | None = None
    is_older: bool = False

    @classmethod
    def read(cls, out: Path) -> Self:
        if not (out / _FILE).exists():
            return cls(out, is_older=any(out.glob("*/*/run.json")))
        content = read_json(out / _FILE, "trainings", "lineages", "secret_check", "is_older")
        lineages = [from_json(Lineage, x) for x in content["lineages"]]
        each = {
            name: from_json(Training, x | {"lineage": lineages[x["lineage"]]})
            for name, x in content["trainings"].items()
        }
        return cls(out, each, content["secret_check"], content["is_older"])

    def save(self) -> None:
        """Lineages are long and most are alike, so each is written once."""
        objects = {id(x.lineage): x.lineage for x in self.by_name.values()}
        texts = {key: repr(lineage) for key, lineage in objects.items()}
        lineages = {texts[key]: lineage for key, lineage in objects.items()}
        places = {text: place for place, text in enumerate(lineages)}
        each = {
            name: dataclasses.asdict(dataclasses.replace(x, lineage=Lineage([], [])))
            | {"lineage": places[texts[id(x.lineage)]]}
            for name, x in self.by_name.items()
        }
        content = {"secret_check": self.secret_check, "is_older": self.is_older, "trainings": each}
        alike = list(map(dataclasses.asdict, lineages.values()))
        write_json(self.out / _FILE, content | {"lineages": alike})

    def note(self, runs: Iterable[StoredRun], points: Mapping[Path, tuple[str, str]]) -> None:
        """`points` has the arm and the point of those that are one. None ceases to be."""
        folders: dict[str, Path] = {}
        for run in (run for run in runs if run.ledger.rounds_counted):
            now, name = Training.of(run), name_of(run)
            if not folders.setdefault(name, run.folder.path).samefile(run.folder.path):
                raise UsageError(
                    f"{folders[name]} and {run.folder.path} are copies of one run. Move the one "
                    "that the study does not describe out of its folder."
                )
            if name not in self.by_name:
                self.add_recordings(load_recordings(run.folder))
            before = self.by_name.get(name, now)
            arm, point = points.get(run.folder.path) or (before.arm, before.point)
            if now.reached < before.reached:
                raise UsageError(
                    f"{run.folder.path} had taken {before.reached} rounds, and an older copy has "
                    "replaced it. Put the newer one back, or choose another `out`."
                )
            model, rounds = before.model, before.rounds
            if rounds != run.ledger.rounds and run.folder.summary.exists():
                model, rounds = digest_at("init_from", str(run.folder.path)), run.ledger.rounds
            self.by_name[name] = dataclasses.replace(
                now,
                model=None if model == now.start else model,  # Or it would be its own start.
                rounds=rounds,
                arm=arm,
                point=point,
                rivals=before.rivals,
                choice=before.choice,
            )

    def keep_secret(self) -> None:
        """The study's folder holds it as a run's does. Another would draw another search."""
        folder = RunFolder(self.out)
        found = read_secret(folder)
        is_lost = found is None or self.secret_check not in (None, check_value(found))
        if is_lost and any(x.is_trial for x in self.by_name.values()):
            raise DamagedFile(
                folder.secret,
                "It drew this study's trials, and another would train a second search. Restore it "
                "from a copy, or choose another `out`.",
            )
        require_own_secret(folder, check=None)
        save_secret(folder, secret := found or unshared_secret())
        self.secret_check = check_value(secret)

    def add_recordings(self, corpora: Sequence[Recordings]) -> None:
        """They tell a speaker under another name, even once the run is gone."""
        add_recordings(RunFolder(self.out / _RECORDINGS), corpora)
        vars(self).pop("_twins", None)

    def recordings(self) -> list[Recordings]:
        return load_recordings(RunFolder(self.out / _RECORDINGS))

    def recognised(self, use: SpeakerUse) -> SpeakerUse:
        """With the names that its speakers have in any of the study's corpora."""
        names = set(use.speakers or ())
        twins = {other: name for name, other in self._twins if name in names and other not in names}
        return dataclasses.replace(use, aliases=twins | use.aliases)

    def behind(self, name: str) -> list[str]:
        """That training, and all that its weights or a choice of it tell of."""
        found, made = [name], collections.defaultdict(list)
        for other, training in self.by_name.items():
            made[training.model].append(other)
        for training in (self.by_name[each] for each in found):
            sources = (*(made[training.start] if training.start else ()), *training.rivals)
            found += [x for x in dict.fromkeys(sources) if x not in found]
        return found

    def uses(self, names: Iterable[str], but_own_of: Collection[str] = ()) -> list[SpeakerUse]:
        """Every use of speakers by those trainings, by their starting models and by their choice.

        A starting model is known by its weights, and counts once. One that has no digest counts
        each time.
        """
        trainings = {name: self.by_name[name] for name in names}
        made = {training.model for training in trainings.values()} - {None}
        found = once_each(
            (x.start or name, [use for use in x.lineage.earlier if use.mechanism])
            for name, x in trainings.items()
            if x.start not in made
        )
        for name, training in trainings.items():
            found += training.public_uses()
            found += training.choice.uses if training.choice else ()
            found += () if name in but_own_of else training.own_uses()
        return list(map(self.recognised, beyond([], found)))

    def sharing(self, names: Iterable[str], clients: Sequence[Lineage]) -> list[str]:
        """Those trainings that have used any of those runs' speakers, in any way."""
        return [name for name in names if on_speakers_of(clients, self.uses([name]))]

    def removed(self, present: Iterable[StoredRun], clients: Sequence[Lineage]) -> list[str]:
        """Those that have used any of those runs' speakers. They may have been exported."""
        names = set(map(name_of, present))
        return self.sharing((name for name in self.by_name if name not in names), clients)

    @functools.cached_property
    def _twins(self) -> list[tuple[str, str]]:
        pairs = (same_in(*two) for two in itertools.permutations(self.recordings(), 2))
        return sorted({(name, other) for each in pairs for name, other in each if name != other})


def name_of(run: StoredRun) -> str:
    if run.ledger.secret_check:
        return run.ledger.secret_check
    noise, start = run.ledger.parameters.noise_multiplier, run.record["sources"].get("init_from")
    digest = hashlib.sha256(repr((run.lineage.speakers, float(noise), start)).encode())
    return f"{_folder_of(run)} {digest.hexdigest()[:16]}"


def beyond(counted: Iterable[SpeakerUse], uses: Iterable[SpeakerUse]) -> list[SpeakerUse]:
    """What `uses` add. A mechanism costs each time, and a use without one says all at once."""
    found, left = [], list(counted)
    for use in uses:
        if use not in left:
            found.append(use)
            left += [] if use.mechanism else [use]
        elif use.mechanism:
            left.remove(use)
    return found


def once_each(starts: Iterable[tuple[str, Sequence[SpeakerUse]]]) -> list[SpeakerUse]:
    """The uses behind starting models, by their digests, however many runs began from each."""
    found: dict[str, list[SpeakerUse]] = {}
    for digest, uses in starts:
        known = found.setdefault(digest, [])
        known += beyond(known, uses)
    return [use for uses in found.values() for use in uses]


def on_speakers_of(clients: Sequence[Lineage], uses: Iterable[SpeakerUse]) -> list[SpeakerUse]:
    return [use for use in uses if any(lineage.overlaps(use) for lineage in clients)]


def _folder_of(run: StoredRun) -> str:
    return "/".join(run.folder.path.parts[-2:])


def runs_in(folder: Path) -> list[StoredRun]:
    """Those of a study's folder that have taken a round, or may be taking one."""
    runs = [StoredRun(record.parent) for record in sorted(folder.glob("*/*/run.json"))]
    return [run for run in runs if run.ledger.rounds_counted or run.folder.is_claimed()]
