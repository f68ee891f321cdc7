"""Writes what `tune` cost into the runs that it chose and their heirs, so that it travels."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from fl_jax.data.recordings import recordings_in
from fl_jax.errors import UsageError
from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.privacy.accounting.statement import all_secret
from fl_jax.runs.corpora import LastCorpus
from fl_jax.runs.files import write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger_files import save_choice
from fl_jax.runs.ledger.lineage import Choice, SpeakerUse
from fl_jax.runs.own_files import withdraw_report
from fl_jax.runs.resuming import with_usual_choices
from fl_jax.runs.start_files import add_recordings, load_recordings
from fl_jax.runs.stored_run import StoredRun
from fl_jax.studies.cells import Cell
from fl_jax.studies.trainings import CHOICE, Training, Trainings, beyond, name_of


def record_choice(cell: Cell, trainings: Trainings, opener: LastCorpus) -> list[Path]:
    """For each seed of that cell's arm, and every run that goes back to one. Returns them."""
    if not (best := cell.best_trial()):
        return []
    folders = [dataclasses.replace(best, seed=seed).folder for seed in cell.stage.seeds]
    chosen = [name for name in map(name_of, _runs_at(folders)) if name in trainings.by_name]
    _note_choice(best, chosen, trainings, opener)
    heirs = list(chosen)
    for model in filter(None, (trainings.by_name[name].model for name in heirs)):
        heirs += [n for n, x in trainings.by_name.items() if x.start == model and n not in heirs]
    runs = _runs_at(trainings.out / trainings.by_name[name].folder for name in heirs)
    recorded = []
    for run in (run for run in runs if name_of(run) in heirs):
        if (choice := _cost(run, trainings)) != Choice():
            _hand_on_recordings(run, choice, trainings)
            _save(run, choice)
            recorded.append(run.folder.path)
    return recorded


def require_covered_choice(
    cell: Cell, trainings: Trainings, runs: Sequence[StoredRun], opener: LastCorpus
) -> None:
    """Refuses to train a private arm whose earlier trainings would leave its winner no ε."""
    trials = cell.trials()
    folders = {trial.folder for trial in trials}
    current = {name_of(run) for run in runs if run.folder.path in folders}
    points = _points_of(cell, trainings)
    earlier = [name for name in points if name not in current]
    tried = {x.point for x in points.values()} | {trial.point_name for trial in trials}
    is_choice = len(tried) > 1 or cell.stage.searches(cell.arm)
    for trial in (x for x in trials if earlier and is_choice and not x.outcome()):
        if not (config := with_usual_choices(trial.planned())).privacy.noisy:
            continue
        corpus = opener(config)
        trainings.add_recordings([recordings_in(corpus.folder, corpus.names.train)])
        clients = corpus.lineage([], config, pretrained=False)
        for name in trainings.sharing(earlier, [clients]):
            uses = clients.facing(trainings.uses([name])).overlapping()
            is_search = points[name].is_trial or cell.stage.searches(cell.arm)
            if is_search or any(use.speakers and not use.mechanism for use in uses):
                raise UsageError(
                    f"{cell.arm_name} has had earlier runs on these speakers in {trainings.out}, "
                    "and no ε would cover a choice that follows them: they had no guarantee, or "
                    "one of the two is a random search. Choose another `out`."
                )


def _runs_at(folders: Iterable[Path]) -> list[StoredRun]:
    return [StoredRun(x) for x in dict.fromkeys(folders) if RunFolder(x).record.exists()]


def _points_of(cell: Cell, trainings: Trainings) -> dict[str, Training]:
    return {name: x for name, x in trainings.by_name.items() if x.arm == cell.arm_name}


def _note_choice(best: Cell, chosen: list[str], trainings: Trainings, opener: LastCorpus) -> None:
    points = _points_of(best, trainings)
    if len({x.point for x in points.values()}) < 2 and not best.drawn:
        return
    dev, drawn = _dev_use(best, trainings, opener), {x.folder for x in best.trials() if x.drawn}
    trials = {name: x for name, x in points.items() if trainings.out / x.folder in drawn}
    for name in chosen:
        own = trainings.by_name[name]
        rivals = [other for other in points if other != name and other not in trials]
        shared = [points[other] for other in trainings.sharing(rivals, [own.lineage])]
        uses = [use for use in (own.choice or Choice()).uses if not use.mechanism] + dev
        uses += [use for trial in trials.values() for use in trial.public_uses()]
        if own.point is None:  # A later seed spends as the winner did, which may have been any.
            kinds = {x.own: x for x in shared if x.own != own.own}
            uses += [use for x in kinds.values() for use in x.own_uses()]
        is_unnamed = any(use.speakers is None for use in dev)  # No `new_speakers` speaks for dev.
        void = Reason.UNCOVERED_CHOICE if is_unnamed else _void(own, shared, trials.values())
        mean = best.stage.trials if own.is_trial and not void else None
        choice = Choice(mean, tuple(beyond([], uses)), void=void)
        trainings.by_name[name] = dataclasses.replace(own, rivals=tuple(rivals), choice=choice)
    trainings.save()


def _dev_use(best: Cell, trainings: Trainings, opener: LastCorpus) -> list[SpeakerUse]:
    """A dev score has no noise."""
    corpus = opener(config := with_usual_choices(best.planned()))
    if not corpus.dev:
        return []
    split, speakers = str(config.splits.dev), corpus.dev.speakers
    if split in corpus.report["splits_without_speakers"]:
        return [SpeakerUse(best.arm_name, None, None, shaped=CHOICE)]
    splits = corpus.names.train if split in corpus.held_out else [split]
    trainings.add_recordings([recordings_in(corpus.folder, splits)])
    aliases = corpus.aliases(speakers)
    return [SpeakerUse(best.arm_name, speakers, None, aliases=aliases, shaped=CHOICE)]


def _void(own: Training, rivals: Sequence[Training], trials: Iterable[Training]) -> str | None:
    """A trial that was extended by hand could have been as long from the start."""
    shapes = {
        (x.start, *x.lineage.speakers, *(dataclasses.replace(y, rounds=1) for y in x.own))
        for x in trials
    }
    if len(shapes) > 1:
        return "the trials of its random search did not all spend the same"
    if own.is_trial and rivals:
        return "its study has tried other settings on the same arm before"
    if any(x.is_trial for x in rivals):
        return "a random search on the same arm came before it"
    return None


def _cost(run: StoredRun, trainings: Trainings) -> Choice:
    """All that the run tells of, but for its own rounds and what it inherited at its start."""
    own = trainings.by_name[name := name_of(run)]
    behind = trainings.behind(name)
    # A trial that has not been chosen has no ε to add to.
    if not (own.choice if own.is_trial else any(trainings.by_name[x].choice for x in behind)):
        return Choice()
    uses = beyond([*own.lineage.earlier, *own.own_uses()], trainings.uses(behind))
    lineage = run.lineage.facing(uses)
    counted, choice = lineage.overlapping(), own.choice or Choice()
    is_uncovered = lineage.reason_for_no_epsilon(run.ledger.parameters.sampling)
    return Choice(
        choice.trials,
        tuple(uses),
        tuple(use.mechanism for use in counted if use.mechanism),
        all_secret(use.secret for use in counted),
        lineage.scope() if uses else (),
        choice.void or (Reason.UNCOVERED_CHOICE if uses and is_uncovered else None),
    )


def _hand_on_recordings(run: StoredRun, choice: Choice, trainings: Trainings) -> None:
    """Without them, a run that starts from this one must take those speakers for anybody."""
    if choice != run.ledger.choice and load_recordings(run.folder):
        named = [set(use.speakers) for use in choice.uses if use.speakers]
        known = trainings.recordings()
        add_recordings(run.folder, [x for x in known if any(y.issubset(x.speakers) for y in named)])


def _save(run: StoredRun, choice: Choice) -> None:
    """The run's summary and report state it too."""
    if choice != run.ledger.choice:
        save_choice(run.folder, choice)
    ledger = dataclasses.replace(run.ledger, choice=choice)
    if summary := run.folder.read_summary():
        privacy = ledger.summary(run.recorded.extrapolate)
        if privacy != summary["privacy"]:
            withdraw_report(run.folder.path)
            del summary["format_version"]
            write_json(run.folder.summary, summary | {"privacy": privacy})
