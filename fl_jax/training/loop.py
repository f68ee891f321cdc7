"""Runs an experiment to its end, from its start or from its newest checkpoint."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from fl_jax.config.parts.optimizers import build_schedule
from fl_jax.config.settings import Config
from fl_jax.errors import Diverged, UsageError
from fl_jax.execution import processes
from fl_jax.federated.server import ServerState
from fl_jax.models.speech_model import parameter_count, trained_count
from fl_jax.privacy.secrecy import check_value
from fl_jax.runs import resuming as run_settings
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.corpora import Corpus, open_corpus
from fl_jax.runs.files import write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger import accounts
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.stored.secret_file import require_own_secret
from fl_jax.runs.upgrade import run_folder as upgrade
from fl_jax.training.assumptions import check_assumptions
from fl_jax.training.checkpoint_state import read_saved, restored
from fl_jax.training.divergence import DivergenceWatch
from fl_jax.training.experiment import Experiment
from fl_jax.training.failures import explained_failures
from fl_jax.training.interrupts import Interrupted, deferred_signals
from fl_jax.training.recorder import Recorder
from fl_jax.training.rounds import take_rounds
from fl_jax.training.run_record import write_start
from fl_jax.training.signal_to_noise import noise_against_signal
from fl_jax.training.starting_model import score_start
from fl_jax.training.summary import summarise
from fl_jax.training.trackers.tracking import OnRound

log = logging.getLogger(__name__)


def train_and_test(
    config: Config,
    opener: Callable[[Config], Corpus] = open_corpus,
    on_round: OnRound | None = None,
) -> dict[str, Any]:
    """Returns the contents of the run's summary.json."""
    processes.join(**dataclasses.asdict(config.hosts), devices=config.devices)
    folder = RunFolder(str(config.out))
    claim = folder.claimed() if processes.is_writer() else contextlib.nullcontext()
    with claim, explained_failures(config):
        setup = Experiment(run_settings.continued(folder, config), folder, opener)
        state, ledger = _start(setup, folder)
        setup.fill_cache()
        start = score_start(setup, folder)
        state = _train(setup, folder, state, ledger, on_round)
        return summarise(setup, folder, state, ledger.through(int(state.round)), start)


def checked_ledger(setup: Experiment, folder: RunFolder, resumed: int) -> Ledger:
    """The ledger with which the run goes on after that round, if it may go on to its end."""
    config = setup.config
    if resumed > config.rounds:
        raise UsageError(
            f"{config.out} has taken {resumed} rounds, more than rounds={config.rounds}. "
            "Raise `rounds`, or choose another `out`."
        )
    if resumed < (exported := folder.last_exported_round()):
        raise UsageError(
            f"Round {exported} of {config.out} was exported, and the run would go back to round "
            f"{resumed}. ε covers only one version of each round.\nRestore "
            f"checkpoints/{exported} from a copy, or choose another `out`."
        )
    ledger = upgrade.ledger_to_go_on(setup.ledger, resumed, config.rounds).through(resumed)
    if ledger.needs_secret and (resumed < config.rounds or not ledger.secret_check):
        require_own_secret(folder, ledger.secret_check)
        ledger = dataclasses.replace(ledger, secret_check=check_value(setup.secret))
    ledger.check(config.rounds, str(config.out))
    accounts.warn_of_large_deltas(ledger.through(config.rounds), config.extrapolate)
    return ledger


def _start(setup: Experiment, folder: RunFolder) -> tuple[ServerState, Ledger]:
    """Checks that the run may go on from where it is, and only then writes to its folder."""
    config, placement, stored = setup.config, setup.placement, None
    if saved_rounds(folder.checkpoints):
        stored = read_saved(setup, folder)
    resumed = 0 if stored is None else int(stored.round)
    ledger = checked_ledger(setup, folder, resumed)
    check_assumptions(setup)
    _warn_of_idle_training(setup)
    mine = [resumed, setup.corpus.identity, run_settings.defining_settings(config)]
    if any(other != mine for other in placement.gather(mine)):
        raise UsageError(
            "The processes differ in their settings, corpus or checkpoints. Give all the same "
            "command, and an `out` that all of them can read."
        )
    state = setup.initial_state() if stored is None else restored(setup, stored)
    if placement.is_writer:
        if resumed < config.rounds:
            folder.withdraw_results()
            folder.divergence.unlink(missing_ok=True)
        write_start(folder, setup, ledger)
        log.info("%s", _introduction(setup, folder, resumed))
        if noise := noise_against_signal(setup):
            log.info("%s", noise)
    return state, ledger


def _warn_of_idle_training(setup: Experiment) -> None:
    config = setup.config
    last_rate = build_schedule(config.server, config.rounds)(config.rounds - 1)
    if config.server.learning_rate and not last_rate:
        log.warning("The learning rate will have decayed to 0: the last rounds change nothing.")
    if config.lora.rank and config.server.optimizer in ("lamb", "lars"):
        log.warning(
            "Adapters start at zero, and %s moves a layer by a share of its norm, so they will "
            "hardly move. Set server.optimizer=adam.",
            config.server.optimizer,
        )
    scored = {speaker for split in setup.corpus.scored.values() for speaker in split.speakers}
    if config.local and scored.isdisjoint(setup.corpus.train.speakers):
        log.warning(
            "No speaker of dev or test trains, so all are scored with the first weights of the "
            "local layers. `fl-jax evaluate --personalize N` lets them train their own."
        )


def _train(
    setup: Experiment,
    folder: RunFolder,
    state: ServerState,
    ledger: Ledger,
    on_round: OnRound | None,
) -> ServerState:
    config, placement = setup.config, setup.placement
    watch, cause = DivergenceWatch(placement, config.rounds), None
    with contextlib.ExitStack() as stack:
        signals, recorder = stack.enter_context(deferred_signals()), None
        if placement.is_writer:
            recorder = stack.enter_context(
                Recorder(setup, folder, ledger, int(state.round), on_round)
            )
        rounds = take_rounds(
            setup.algorithm,
            state,
            setup.waves,
            setup.key_for,
            config.rounds,
            setup.model.front_end,
            setup.census,
        )
        stack.enter_context(contextlib.closing(rounds))
        for number in range(int(state.round) + 1, config.rounds + 1):
            # Before the round, which uses up the state that they start from.
            is_diagnosed = config.diagnostics.every and number % config.diagnostics.every == 0
            layers = setup.diagnose(state) if is_diagnosed else {}
            taken = dataclasses.replace(next(rounds), layers=layers)
            state = taken.state
            if cause := watch.cause(setup.algorithm.trained(state).params, taken.metrics):
                break
            if taken.number % config.evaluation.every == 0 and setup.corpus.dev:
                scores = setup.transcripts(setup.corpus.dev, state).scores()
                data = str(setup.corpus.scored_data(config, str(config.splits.dev)))
                taken.metrics.update(dev_wer=scores["wer"], dev_cer=scores["cer"], dev_data=data)
                taken.metrics.update(dev_normalizer=scores["normalizer"])
            signalled = max(placement.gather(max(signals, default=0)))
            if recorder is not None:
                stopping = bool(signalled) or taken.number == config.rounds
                recorder.record(taken, stopping=stopping, is_sound=watch.is_sound)
            if signalled:
                break
        if recorder is not None:
            recorder.wait()
        # After the save: a signal may come during it, and a process that left would abort it.
        signalled = max(placement.gather(max(signals, default=0)))
        if cause:
            raise _diverged(folder, int(state.round), cause, placement.is_writer)
        if signalled:
            raise Interrupted(
                signalled, f"Saved round {int(state.round)}. The same command resumes."
            )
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


def _introduction(setup: Experiment, folder: RunFolder, resumed: int) -> str:
    report, speakers = setup.corpus.report, len(setup.corpus.train.speakers)
    speech = "synthetic speech" if report["synthetic"] else setup.corpus.folder.resolve().name
    if planted := setup.config.canaries.speakers:
        speech += f" and {planted:,} canaries"
    trained = f" ({trained_count(setup.model):,} trained)" if setup.whole_model.frozen else ""
    return (
        f"{parameter_count(setup.whole_model):,} parameters{trained}, "
        f"{speakers:,} speakers of {speech}, "
        f"{setup.placement.size} × {setup.placement.device.device_kind}. "
        + (f"Resuming {folder.path} after round {resumed}." if resumed else "Compiling.")
    )
