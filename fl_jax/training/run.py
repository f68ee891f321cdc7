"""A run, from its start or its newest checkpoint to its report. Read it from the top."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fl_jax.config.overrides import Overrides
from fl_jax.config.parts.optimizers import build_direction
from fl_jax.config.settings import Config
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.errors import Diverged, UsageError
from fl_jax.evaluation.reports.page import report
from fl_jax.execution import processes
from fl_jax.execution.compiling import releasing_compiler_memory
from fl_jax.federated.diagnostics import Diagnostics
from fl_jax.federated.server import ServerState
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.runs import own_files
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.corpora import Corpus, open_corpus
from fl_jax.runs.files import write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.resuming import continued, defining_settings, load_experiment
from fl_jax.signals import Interrupted, stop_signals
from fl_jax.training import hosts, preflight
from fl_jax.training.experiment import Experiment
from fl_jax.training.failures import DivergenceWatch, explained_failures
from fl_jax.training.recorder import Recorder, write_start
from fl_jax.training.rounds import Rounds
from fl_jax.training.scoring import dev_scores, score_start, summarise
from fl_jax.training.trackers import OnRound

log = logging.getLogger(__name__)


def run(
    experiment: str | Path, overrides: Overrides = (), *, on_round: OnRound | None = None
) -> dict[str, Any]:
    """Trains, tests, and returns the contents of the run's summary.json. Call it again to resume.

    Args:
      experiment: A shipped name or a YAML file.
      overrides: Settings, as ["client.steps=2"], {"client.steps": 2} or {"client": {"steps": 2}}.
      on_round: Gets each round's line of metrics.jsonl, as a dict. If it fails, the run goes on.

    Raises:
      UsageError: A setting or a file is wrong.
    """
    return run_and_report(load_experiment(experiment, overrides), on_round=on_round)


def run_and_report(
    config: Config,
    opener: Callable[[Config], Corpus] = open_corpus,
    on_round: OnRound | None = None,
) -> dict[str, Any]:
    folder = RunFolder(str(config.out))
    own_files.require_free(folder.path, [config.mode])
    with contextlib.ExitStack() as stack:
        stack.enter_context(stop_signals())  # Outside the rounds, there is nothing to save.
        hosts.join(config)
        signals = stack.enter_context(stop_signals(deferred=processes.has_peers()))
        stack.enter_context(processes.watched(config.hosts.hung_minutes))
        stack.enter_context(hosts.claimed(folder))
        stack.enter_context(explained_failures(config))
        stack.enter_context(releasing_compiler_memory())
        setup = Experiment.of(continued(folder, config), folder, opener)
        state, ledger = _start(setup)
        hosts.stop_if_signalled(signals)
        setup.fill_cache()
        hosts.stop_if_signalled(signals)
        start = score_start(setup)
        hosts.stop_if_signalled(signals)
        state = _train(setup, state, ledger, on_round)
        summary = summarise(setup, state, ledger.through(int(state.round)), start)
        hosts.stop_if_signalled(signals)
    if processes.is_writer():
        log.info("Wrote %s", report(summary["out"]))
    return summary


def _start(setup: Experiment) -> tuple[ServerState, Ledger]:
    """Checks that the run may go on from where it is, and only then writes to its folder."""
    config, folder, placement, states = setup.config, setup.folder, setup.placement, setup.states
    saved = states.read_saved(folder, config) if saved_rounds(folder.checkpoints) else None
    resumed = 0 if saved is None else int(saved.round)
    ledger = preflight.checked_ledger(setup, resumed)
    preflight.check_assumptions(setup)
    preflight.warn_of_idle_training(config, setup.corpus)
    mine = [resumed, setup.corpus.identity, defining_settings(config)]
    if any(other != mine for other in placement.gather(mine)):
        raise UsageError(
            "The processes differ in their settings, corpus or checkpoints. Give all the same "
            "command, and an `out` that all of them can read."
        )
    state = states.initial() if saved is None else states.restored(saved)
    if placement.is_writer:
        if resumed < config.rounds:
            folder.withdraw_results()
            folder.divergence.unlink(missing_ok=True)
        write_start(setup, ledger)
        log.info("%s", _introduction(setup, resumed))
        if noise := preflight.noise_against_signal(setup):
            log.info("%s", noise)
    return state, ledger


def _train(
    setup: Experiment, state: ServerState, ledger: Ledger, on_round: OnRound | None
) -> ServerState:
    config, placement, algorithm, feed = setup.config, setup.placement, setup.algorithm, setup.feed
    resumed, last = int(state.round), config.rounds
    diagnose = Diagnostics(algorithm, rounds=last, direction=build_direction(config.server))
    watch, cause, recorder = DivergenceWatch(placement, last), None, None
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(stop_signals(deferred=True))
        if placement.is_writer:
            recorder = stack.enter_context(Recorder(setup, ledger, resumed, on_round))
        rounds = stack.enter_context(Rounds(feed, state, range(resumed, last)))
        for number in range(resumed + 1, last + 1):
            key, layers = setup.keys.after(state, algorithm), {}
            if config.diagnostics.every and number % config.diagnostics.every == 0:
                # Before the round, which uses up the state that they start from.
                cohort, redrawn = (feed.waves(number - 1, WaveCounts(), draw) for draw in (0, 1))
                layers = diagnose(state, cohort, key, redrawn)
            taken = dataclasses.replace(rounds.take(state, key), layers=layers)
            state = taken.state
            if cause := watch.cause(algorithm.trained(state).params, taken.metrics):
                break
            if number % config.evaluation.every == 0 and setup.corpus.dev:
                taken.metrics.update(dev_scores(setup, setup.corpus.dev, state))
            signalled = max(placement.gather(max(signals, default=0)))
            if recorder is not None:
                stopping = bool(signalled) or number == last
                recorder.record(taken, stopping=stopping, is_sound=watch.is_sound)
            if signalled:
                break
        if recorder is not None:
            recorder.checkpoints.wait()
        # After the save: a signal may come during it, and a process that left would abort it.
        signalled = max(placement.gather(max(signals, default=0)))
        reached = int(state.round)
        if cause:
            raise _diverged(setup.folder, reached, cause, placement.is_writer)
        if signalled:
            raise Interrupted(signalled, f"Saved round {reached}. The same command resumes.")
    return state


def _diverged(folder: RunFolder, number: int, cause: str, is_writer: bool) -> Diverged:
    if is_writer:
        write_json(folder.divergence, {"round": number, "reason": cause})
    saved = saved_rounds(folder.checkpoints)
    kept = f"The checkpoint of round {saved[-1]} is kept." if saved else "It has no checkpoint."
    return Diverged(
        f"The run diverged in round {number}: {cause}. {kept}\n"
        "Lower client.learning_rate or server.learning_rate, in another `out`."
    )


def _introduction(setup: Experiment, resumed: int) -> str:
    report, speakers = setup.corpus.report, len(setup.corpus.train.speakers)
    speech = "synthetic speech" if report["synthetic"] else setup.corpus.folder.resolve().name
    if planted := setup.config.canaries.speakers:
        speech += f" and {planted:,} canaries"
    trained = f" ({trained_count(setup.model):,} trained)" if setup.whole_model.frozen else ""
    together = setup.placement.devices_per_client
    shared = f", {together} to a client" if together > 1 else ""
    return (
        f"{parameter_count(setup.whole_model):,} parameters{trained}, "
        f"{speakers:,} speakers of {speech}, "
        f"{setup.placement.size} × {setup.placement.device.device_kind}{shared}. "
        + (f"Resuming {setup.folder.path} after round {resumed}." if resumed else "Compiling.")
    )
