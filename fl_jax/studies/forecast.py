"""What a study's runs would cost in time and in ε, found without training or writing anything."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fl_jax.config.overrides import as_override
from fl_jax.config.settings import NOISE_KEYS, Config
from fl_jax.config.values import to_settings
from fl_jax.data.recordings import Recordings, recordings_in
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting.accountant import account
from fl_jax.privacy.accounting.caveats import with_search_counted
from fl_jax.privacy.accounting.statement import all_secret
from fl_jax.progress import progress_bar
from fl_jax.runs import resuming
from fl_jax.runs.corpora import Corpus, LastCorpus
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.lineage import Lineage, SpeakerUse
from fl_jax.runs.sources.origin import public_uses, recognised
from fl_jax.runs.stored_run import StoredRun
from fl_jax.studies.cells import Cell, arms, cells
from fl_jax.studies.jobs import shares
from fl_jax.studies.study import Study
from fl_jax.studies.sweep import checked, with_noise
from fl_jax.studies.total import accountant_of, no_total
from fl_jax.studies.trainings import CHOICE, Trainings, once_each
from fl_jax.training.dry_run.costs import dry_run
from fl_jax.training.experiment import Experiment

Json = dict[str, Any]

# Runs that differ only in these spend the same, and in the further ones take about as long.
_FREE = ("seed", "server.learning_rate", "client.learning_rate")
_AS_LONG = (*_FREE, "clipping.bound", "extrapolate.", *(f"privacy.{key}" for key in NOISE_KEYS))
_ONE_HOST = ("hosts.coordinator=null", "hosts.count=1", "hosts.index=null", "hosts.slurm=false")


def forecast(study: Study, *, cell: int | None = None, jobs: int = 1) -> Json:
    """The runs, each with its ε and its seconds unless it has ended, and the whole study's ε."""
    checked(study, cell, jobs)
    devices = shares(jobs)[0].devices if jobs > 1 else None
    planner, rows = _Planner(study := with_noise(study), devices), []
    chosen = [pair for pair in enumerate(cells(study)) if cell in (None, pair[0])]
    with progress_bar("planning runs") as update, users_mistake():
        for number, each in chosen:
            rows.append({"cell": number, **planner.row(each)})
            update(len(rows), len(chosen))
        total = planner.total()
        if reason := _spent_otherwise(study):
            rows = [row | {"own_epsilon": None, "epsilon": None} for row in rows]
            total = no_total(reason)
    seconds = [row["seconds"] for row in rows]
    return {"runs": rows, "seconds": max(sum(seconds) / jobs, *seconds), **total}


def _spent_otherwise(study: Study) -> str | None:
    """Why a run that has begun would end with another ε than is planned for it, if one would."""
    for arm in arms(study):
        for point, seed in itertools.product(arm.points(), arm.stage.seeds):
            cell = dataclasses.replace(point, seed=seed)
            if not (folder := RunFolder(cell.folder)).has_begun():
                continue
            try:
                rounds = resuming.continued(folder, cell.config()).rounds
            except UsageError as error:
                return str(error).splitlines()[0].rstrip(".")
            if StoredRun(folder.path).ledger.through(rounds).rounds_counted > rounds:
                return f"{folder.path} has spent more than its {rounds} rounds"
    return None


class _Plan(NamedTuple):
    """A run before its first round.

    Attributes:
      start: The digest of the model from outside the study that it goes back to, if any.
      public, own: Its uses of speakers before its first round, and in its rounds.
    """

    config: Config
    corpus: Corpus
    lineage: Lineage
    ledger: Ledger
    start: str | None
    public: list[SpeakerUse]
    own: list[SpeakerUse]


class _Planner:
    def __init__(self, study: Study, devices: int | None) -> None:
        self._study, self._devices, self._opener = study, devices, LastCorpus()
        self._plans: dict[str, _Plan] = {}
        self._seconds: dict[str, float] = {}
        self._starts: dict[str, list[SpeakerUse]] = {}
        self._recordings: dict[tuple[str, ...], Recordings] = {}

    def row(self, cell: Cell) -> Json:
        """Where dev has yet to choose its point, the figures are the largest of any."""
        is_search = cell.stage.searches(cell.arm)
        points = cell.points() if cell.candidate is None else [cell]
        runs = float(cell.stage.trials or 1) if is_search else 1
        # A search's progress would tell how many trials it has drawn.
        is_done = not is_search and self._has_ended(cell)
        plans, behind = list(map(self._plan, points)), self._behind(cell)
        own = [plan.ledger.guarantee(plan.config.rounds).epsilon for plan in plans]
        chosen = [self._spent([plan], behind)["total_epsilon"] for plan in plans]
        return {
            "name": str(cell),
            "runs": runs,
            "status": "finished" if is_done else "unfinished",
            "seconds": 0 if is_done else runs * max(map(self._time, points)),
            "own_epsilon": None if None in own else max(filter(None, own), default=0),
            "epsilon": None if None in own + chosen else max(chosen),
            "delta": max(plan.ledger.delta for plan in plans),
            "secret_seed": all_secret(plan.ledger.secret_seed for plan in plans),
            "scope": list(dict.fromkeys(x for plan in plans for x in plan.ledger.scope)),
        }

    def total(self) -> Json:
        plans, uses, planned = [], [], set()
        for arm in arms(self._study):
            plans += (own := list(map(self._plan, arm.points())))
            uses += self._choice(arm)
            for seed in arm.stage.seeds[1:]:
                uses += self._later_seed(dataclasses.replace(arm, seed=seed))
            is_start = any(x.init_from == arm.stage_name for x in self._study.stages.values())
            if _spend_differently(own) and (is_start or arm.stage.seeds[1:]):
                return no_total(f"the points of `tune` in {arm.arm_name} spend different amounts")
            for seed in arm.stage.seeds:
                planned |= {dataclasses.replace(x, seed=seed).folder for x in arm.points()}
        out = self._study.out
        begun = {out / x.folder for x in Trainings.read(out).by_name.values()}
        if begun - planned or not all(RunFolder(x).record.exists() for x in begun):
            return no_total(f"{out} has had other runs, or trials, which the sweep itself counts")
        if not (noisy := [plan for plan in plans if plan.ledger.is_noisy]):
            return no_total("no run has noise")
        return self._spent(noisy, once_each(self._starts.items()) + uses)

    def _spent(self, clients: Sequence[_Plan], uses: list[SpeakerUse]) -> Json:
        """What those uses spend on the speakers of those runs."""
        counted: dict[int, SpeakerUse] = {}
        for plan in {id(plan): plan for plan in clients}.values():
            own = plan.ledger.guarantee(plan.config.rounds)
            if own.epsilon is None:
                return no_total(f"a run has no ε: {own}")
            known = recognised(uses, list(self._recordings.values()), plan.corpus, plan.config)
            vouched = plan.lineage.apart() if plan.lineage.new_speakers else []
            lineage = plan.lineage.facing(use for use in known if use not in vouched)
            if lineage.reason_for_no_epsilon(plan.ledger.parameters.sampling):
                return no_total("some clients would be used without a guarantee too")
            overlapping = set(map(id, lineage.overlapping()))
            counted |= {n: use for n, use in enumerate(known) if id(use) in overlapping}
        delta = min(plan.ledger.delta for plan in clients)
        spent = tuple(use.mechanism for use in counted.values() if use.mechanism)
        found = _account(spent, delta, accountant_of(plan.ledger.accountant for plan in clients))
        return {
            "total_epsilon": found.epsilon,
            "total_delta": delta,
            "total_mu": found.mu,
            "secret_seed": all_secret(use.secret for use in counted.values()),
            "scope": with_search_counted(x for plan in clients for x in plan.ledger.scope),
        }

    def _behind(self, cell: Cell) -> list[SpeakerUse]:
        """Every use of speakers that this run's model would tell of, if dev chose its point."""
        uses, start = self._choice(cell), cell.starting_model()
        if cell.seed != cell.stage.seeds[0]:
            uses = self._later_seed(cell) + (uses if cell.stage.point_count(cell.arm) > 1 else [])
        if start:
            return self._behind(start) + uses
        digests = {self._plan(point).start for point in cell.points()}
        return once_each(pair for pair in self._starts.items() if pair[0] in digests) + uses

    def _choice(self, cell: Cell) -> list[SpeakerUse]:
        """The uses by all the points of its arm, and by the dev split that chooses among them."""
        first, *others = plans = list(map(self._plan, cell.points()))
        uses = [use for plan in plans for use in plan.public]
        if cell.stage.searches(cell.arm):
            trials = cell.stage.trials
            uses += [
                dataclasses.replace(use, mechanism=dataclasses.replace(mechanism, trials=trials))
                if (mechanism := use.mechanism)
                else use
                for use in first.own
            ]
        else:
            uses += [use for plan in plans for use in plan.own]
        corpus, split = first.corpus, str(first.config.splits.dev)
        if others and corpus.dev:
            self._note(corpus, corpus.names.train if split in corpus.held_out else [split])
            is_named = split not in corpus.report["splits_without_speakers"]
            speakers, aliases = corpus.dev.speakers, corpus.aliases(corpus.dev.speakers)
            dev = SpeakerUse(cell.arm_name, speakers if is_named else None, None, aliases=aliases)
            uses.append(dataclasses.replace(dev, shaped=CHOICE))
        return uses

    def _later_seed(self, cell: Cell) -> list[SpeakerUse]:
        """It spends as the winner did, which may be any point."""
        plans = (self._plan(dataclasses.replace(x, seed=cell.seed)) for x in cell.points())
        kinds = {tuple(use.mechanism for use in plan.own): plan for plan in plans}
        return [use for plan in kinds.values() for use in plan.own]

    def _plan(self, cell: Cell) -> _Plan:
        start, config = cell.starting_model(), self._config(cell)
        if (key := f"{start} {_settings_but(config, _FREE)}") in self._plans:
            return self._plans[key]
        folder = RunFolder(str(config.out))
        setup = Experiment.of(
            resuming.continued(folder, config), folder, self._opener, is_trial=True
        )
        config, corpus, ledger = setup.config, setup.corpus, setup.ledger
        lineage, digest = setup.origin.lineage, setup.origin.digests.get("init_from")
        self._note(corpus, corpus.names.train)
        self._recordings |= {(x.corpus, *x.speakers): x for x in setup.origin.recordings}
        public = public_uses(config, corpus, lineage.earlier)
        if digest:
            self._starts[digest] = lineage.earlier[: len(lineage.earlier) - len(public)]
        if start:
            behind = self._behind(start)
            behind = recognised(behind, list(self._recordings.values()), corpus, config)
            ledger = ledger.after(lineage := dataclasses.replace(lineage, earlier=behind + public))
            z = ledger.noise_for(config.privacy, config.rounds)
            parameters = dataclasses.replace(ledger.parameters, noise_multiplier=z)
            ledger = dataclasses.replace(ledger, parameters=parameters)
        own = map(lineage.described, ledger.uses_of(lineage.speakers, str(cell), config.rounds))
        self._plans[key] = _Plan(config, corpus, lineage, ledger, digest, public, list(own))
        return self._plans[key]

    def _time(self, cell: Cell) -> float:
        if (key := _settings_but(self._config(cell), _AS_LONG)) not in self._seconds:
            found = dry_run(cell.stage.extends, self._overrides(cell), self._devices)
            self._seconds[key] = found["seconds"]
        return self._seconds[key]

    def _config(self, cell: Cell) -> Config:
        return resuming.load_experiment(cell.stage.extends, self._overrides(cell))

    def _overrides(self, cell: Cell) -> list[str]:
        """What the first stage starts from stands in for a model that is yet to be trained."""
        first = cell
        while earlier := first.starting_model():
            first = earlier.points()[0]
        start: Json = {"init_from": first.planned().init_from} if first is not cell else {}
        if start == {"init_from": None}:
            start["shrink_norms"] = 1
        nowhere = as_override("out", str(self._study.out / ".planned"))
        return [*cell.overrides(start), nowhere, *_ONE_HOST]

    def _has_ended(self, cell: Cell) -> bool:
        # A stage's folder comes after the secret that a search's folders follow.
        has_begun = (self._study.out / cell.stage_name).exists()
        return bool(has_begun and (settled := cell.settled()) and settled.outcome())

    def _note(self, corpus: Corpus, splits: Sequence[str]) -> None:
        """They tell a speaker under another name."""
        found = recordings_in(corpus.folder, splits)
        self._recordings[found.corpus, *found.speakers] = found


_account = functools.lru_cache(account)


def _spend_differently(plans: Sequence[_Plan]) -> bool:
    return len({tuple(use.mechanism for use in plan.own) for plan in plans}) > 1


def _settings_but(config: Config, keys: tuple[str, ...]) -> str:
    return repr({key: x for key, x in to_settings(config).items() if not key.startswith(keys)})
