"""Shares a study's `total_epsilon` among its runs, before any of them is taken."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from fl_jax.config.keys import exclusive
from fl_jax.config.parts.assembly import design_parameters
from fl_jax.config.settings import NOISE_KEYS, Config
from fl_jax.data.recordings import recordings_in
from fl_jax.errors import UsageError, users_mistake
from fl_jax.privacy.accounting.accountant import epsilon_of
from fl_jax.privacy.accounting.calibration import least_within
from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.privacy.accounting.mechanism import LEAST_NOISE, MOST_NOISE, Mechanism
from fl_jax.privacy.accounting.statement import rounded_up
from fl_jax.runs.corpora import LastCorpus
from fl_jax.runs.ledger.lineage import Lineage, SpeakerUse
from fl_jax.runs.resuming import with_usual_choices
from fl_jax.runs.sources.origin import public_uses, uses_behind
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.studies.cells import Cell, arms, cells
from fl_jax.studies.study import Study
from fl_jax.studies.total import accountant_of
from fl_jax.studies.trainings import Trainings, on_speakers_of, once_each, runs_in
from fl_jax.studies.tuning_rules import require_one_mechanism, require_separate_dev

log = logging.getLogger(__name__)

_NOISE = tuple(f"privacy.{key}" for key in NOISE_KEYS)


class _PrivateArm(NamedTuple):
    """`shape` is the mechanism of each of its runs, but for the amount of noise.

    `starts` has the uses behind each of its starting models, by that model's digest.
    """

    cell: Cell
    config: Config
    shape: Mechanism
    lineage: Lineage
    starts: dict[str, list[SpeakerUse]]


def within_budget(study: Study) -> Study:
    """The study with the noise at which all its private runs have the same ε of their own."""
    if (budget := study.total_epsilon) is None:
        return study
    opener, as_if = LastCorpus(), _as_if_private(study, budget)
    private = [_private_arm(cell, opener) for cell in arms(as_if) if cell.arm_name in as_if.noise]
    protected = {name for arm in private for name in arm.lineage.names()}
    clients = [arm.lineage for arm in private]
    for cell in arms(study):
        _require_no_other_use(cell, cell.arm_name not in as_if.noise, clients, opener)
        require_separate_dev(cell, protected, opener)
    with users_mistake("total_epsilon: "):
        multipliers = _shared_out(budget, private)
    noise = {}
    for cell, config, shape, *_ in private:
        noise[cell.arm_name] = exclusive({"privacy.noise_multiplier": multipliers[shape]})
        if config.privacy.noise == "banded":  # A run chooses its bands only for a target ε.
            noise[cell.arm_name]["privacy.separation"] = shape.separation
    return dataclasses.replace(study, noise=noise)


def require_no_other_runs(study: Study, trainings: Trainings, opener: LastCorpus) -> None:
    """Runs of another plan have spent some of the budget already, even if they are gone."""
    if study.total_epsilon is None:
        return
    runs, clients = runs_in(study.out), []
    for cell in (cell for cell in arms(study) if cell.arm_name in study.noise):
        corpus = opener(config := with_usual_choices(cell.points()[0].planned()))
        trainings.add_recordings([recordings_in(corpus.folder, corpus.names.train)])
        clients.append(corpus.lineage([], config, pretrained=False))
    for name in trainings.removed(runs, clients):
        raise UsageError(
            f"{study.out / trainings.by_name[name].folder} was removed, and has spent its share of "
            "total_epsilon. Put it back, or choose another `out`."
        )
    trials = (trial for cell in arms(study) for trial in cell.trials())
    chosen = filter(None, (cell.settled() for cell in cells(study)))
    planned = {cell.folder: cell.planned() for cell in (*trials, *chosen)}
    for run in runs:
        own = planned.get(run.folder.path)
        if (
            own is None
            or run.ledger.parameters.noise_multiplier != (own.privacy.noise_multiplier or 0)
            or run.ledger.rounds_counted > own.rounds
        ):
            raise UsageError(
                f"{run.folder.path} is not one of the runs among which total_epsilon is shared, "
                "and the total would count it too. Undo your change to the study, or choose "
                "another `out`."
            )


def _as_if_private(study: Study, budget: float) -> Study:
    """Every arm that can take noise has some, which decides how its cohorts are drawn."""
    noise = {}
    for cell in arms(study):
        for point in cell.points():
            own = cell.stage.overrides(cell.arm, point.candidate or {})
            if varied := [key for key in _NOISE if own.get(key) != cell.stage.settings.get(key)]:
                raise UsageError(
                    f"total_epsilon sets the noise, and {point} has its own {varied[0]}. "
                    "Keep one of the two."
                )
            config = point.planned()
            if config.mode == "federated" and config.clipping.kind != "none":
                noise[cell.arm_name] = exclusive({"privacy.epsilon": budget})
    if not noise:
        raise UsageError("total_epsilon needs federated runs with clipping. Set clipping.kind.")
    return dataclasses.replace(study, noise=noise)


def _private_arm(cell: Cell, opener: LastCorpus) -> _PrivateArm:
    corpus = opener(config := require_one_mechanism(cell))
    speakers = corpus.train.speakers
    config = config.for_population(len(speakers))
    parameters = design_parameters(config, len(speakers) + config.canaries.speakers)
    first = cell
    while earlier := first.starting_model():  # Only the first stage's come from outside the study.
        first = earlier
    paths = dict.fromkeys(point.planned().init_from for point in first.points())
    models = (StoredModel(path) for path in paths if path)
    starts = {model.digest: uses_behind(model, corpus, config)[0] for model in models}
    lineage = corpus.lineage(once_each(starts.items()), config, pretrained=False)
    reason: str | None = Reason.IID if config.partition.kind != "speaker" else None
    if reason := reason or lineage.reason_for_no_epsilon(parameters.sampling):
        raise UsageError(f"total_epsilon cannot be met for {cell.arm_name}: {reason}.")
    shape = parameters.mechanism(config.rounds, z=1)
    return _PrivateArm(cell, config, shape, lineage, starts)


def _require_no_other_use(
    arm: Cell, lacks_noise: bool, clients: Sequence[Lineage], opener: LastCorpus
) -> None:
    for cell in arm.points():
        corpus = opener(config := with_usual_choices(cell.planned()))
        own = SpeakerUse(str(cell), corpus.train.speakers, None)
        own = corpus.lineage([], config, pretrained=False).described(own)
        if lacks_noise and on_speakers_of(clients, [own]):
            raise UsageError(
                f"total_epsilon cannot be met: {cell} cannot take noise, and trains on the "
                "speakers of a run that does. Give it clipping, or public speakers alone."
            )
        if on_speakers_of(clients, public_uses(config, corpus, [])):
            raise UsageError(
                f"total_epsilon cannot be met: {cell} takes as public some speakers who are "
                "another run's clients. Give all arms the same `partition` and `splits`."
            )


def _shared_out(budget: float, private: Sequence[_PrivateArm]) -> dict[Mechanism, float]:
    """The noise multiplier of each shape."""
    delta = min(arm.config.privacy.delta_for(arm.shape.population) for arm in private)
    accountant = accountant_of(arm.config.privacy.accountant for arm in private)
    earlier = once_each(start for arm in private for start in arm.starts.items())
    earlier = on_speakers_of([arm.lineage for arm in private], earlier)
    inherited = [use.mechanism for use in earlier if use.mechanism]
    if len(inherited) < len(earlier):
        raise ValueError("a starting model may have used some clients without a guarantee.")
    first, *other_shapes = dict.fromkeys(arm.shape for arm in private)

    def own_epsilon(shape: Mechanism, z: float) -> float:
        return epsilon_of([dataclasses.replace(shape, noise_multiplier=z)], delta, accountant)[0]

    def multipliers(z: float) -> dict[Mechanism, float]:
        found = {first: z}
        for shape in other_shapes:
            epsilon = own_epsilon(first, z)
            own = functools.partial(own_epsilon, shape)
            found[shape] = least_within(own, epsilon, LEAST_NOISE, MOST_NOISE) if epsilon else z
        # Rounded, so that every machine that works on the study gives a run the same noise.
        return {shape: float(rounded_up(z, digits=4)) for shape, z in found.items()}

    def spent(z: float) -> float:
        runs, noise = list(inherited), multipliers(z)
        for cell, _, shape, *_ in private:
            run, stage = dataclasses.replace(shape, noise_multiplier=noise[shape]), cell.stage
            if stage.trials and stage.searches(cell.arm):
                runs.append(dataclasses.replace(run, trials=stage.trials))
            else:
                runs += [run] * (stage.point_count(cell.arm) + len(stage.seeds) - 1)
        return epsilon_of(runs, delta, accountant)[0]

    z = least_within(spent, budget, LEAST_NOISE, MOST_NOISE)
    if z >= MOST_NOISE:
        raise ValueError(
            f"{budget:g} is unreachable. However much noise is added, this study and any models "
            f"that it starts from spend {rounded_up(spent(z))} together. Raise it."
        )
    log.info("Each private run gets ε = %s of the total.", rounded_up(own_epsilon(first, z)))
    return multipliers(z)
