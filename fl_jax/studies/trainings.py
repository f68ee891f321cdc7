"""A study's record of every training that it has begun, which outlives a run's folder."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from fl_jax.accounting.mechanism import Mechanism
from fl_jax.runs.files import read_json, write_json
from fl_jax.sources.stored_run import StoredRun

_FILE = ".trainings.json"


@dataclasses.dataclass(frozen=True)
class Training:
    """What a run spends, once it has taken all its rounds.

    Attributes:
      folder: Within the study's.
      own: Empty if it has no ε.
      start, inherited: The digest of its starting model, and what that spent on its speakers.
      speakers: A digest of their names.
      arm, point: Where it was a point of `tune`: of which arm, and which one.
    """

    folder: str
    own: tuple[Mechanism, ...]
    start: str | None
    inherited: tuple[Mechanism, ...]
    speakers: str
    secret: bool | None
    is_trial: bool
    arm: str | None = None
    point: str | None = None

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        # One that diverged has stopped early, and counts as the whole run that it could have been.
        ledger = run.ledger.through(run.recorded.rounds)
        guarantee = ledger.guarantee(ledger.rounds)
        return cls(
            folder="/".join(run.folder.path.parts[-2:]),
            own=() if guarantee["epsilon"] is None else ledger.own_mechanisms(ledger.rounds),
            start=run.record["sources"].get("init_from"),
            inherited=ledger.inherited,
            speakers=hashlib.sha256(repr(run.lineage.speakers).encode()).hexdigest()[:16],
            secret=guarantee.get("secret_seed", False),
            is_trial=run.lineage.searched,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        typed: dict[str, Any] = {
            x: tuple(map(Mechanism.from_json, fields[x])) for x in ("own", "inherited")
        }
        return cls(**fields | typed)


@dataclasses.dataclass
class Trainings:
    """Change it only under the study's lock.

    Attributes:
      by_name: A run that is trained again in the same folder has another secret, and so another
        name. Without a secret it is the same model, and goes by its folder.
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
        content = read_json(out / _FILE, "trainings", "secret_check", "is_older")
        each = {name: Training.from_json(x) for name, x in content["trainings"].items()}
        return cls(out, each, content["secret_check"], content["is_older"])

    def save(self) -> None:
        each = {name: dataclasses.asdict(x) for name, x in self.by_name.items()}
        content = {"secret_check": self.secret_check, "is_older": self.is_older, "trainings": each}
        write_json(self.out / _FILE, content)

    def note(self, runs: Iterable[StoredRun], points: Mapping[Path, tuple[str, str]]) -> None:
        """`points` has the arm and the point of those that are one. None ceases to be."""
        for run in (run for run in runs if run.ledger.rounds_counted):
            before = self.by_name.get(name := name_of(run))
            arm, point = points.get(run.folder.path) or (
                (before.arm, before.point) if before else (None, None)
            )
            self.by_name[name] = dataclasses.replace(Training.of(run), arm=arm, point=point)

    def removed(self, present: Iterable[StoredRun]) -> list[Training]:
        """The private ones. Their models may have been exported."""
        names = set(map(name_of, present))
        return [x for name, x in self.by_name.items() if x.own and name not in names]


def name_of(run: StoredRun) -> str:
    return run.ledger.secret_check or "/".join(run.folder.path.parts[-2:])


def spent_by(trainings: Iterable[Training], counted: Iterable[str | None]) -> list[Mechanism]:
    """With each of their starting models once, but for those whose digests are `counted`."""
    found, starts = list[Mechanism](), set(counted)
    for training in trainings:
        found += training.own if training.start in starts else training.inherited + training.own
        starts.add(training.start)
    return found


def runs_in(folder: Path) -> list[StoredRun]:
    """Those of a study's folder that have taken a round, or may be taking one."""
    runs = [StoredRun(record.parent) for record in sorted(folder.glob("*/*/run.json"))]
    return [run for run in runs if run.ledger.rounds_counted or run.folder.is_claimed()]
