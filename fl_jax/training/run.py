"""Runs an experiment to its end, from its start or from its newest checkpoint."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from fl_jax.bench.cost import explained_failures
from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.federated import processes as hosts
from fl_jax.federated.placement import replicate
from fl_jax.federated.round import ServerState
from fl_jax.runs.checkpoints import read_state, saved_rounds
from fl_jax.runs.folder import RunFolder, write_json
from fl_jax.runs.logs import speed_summary
from fl_jax.training import run_record
from fl_jax.training.corpora import Corpus, open_corpus
from fl_jax.training.evaluation import Transcripts
from fl_jax.training.experiment import Experiment
from fl_jax.training.interrupts import Interrupted, deferred_signals
from fl_jax.training.optimizers import build_schedule
from fl_jax.training.recorder import recording
from fl_jax.training.rounds import take_rounds

log = logging.getLogger(__name__)


def train_and_test(
    config: Config, opener: Callable[[Config], Corpus] = open_corpus
) -> dict[str, Any]:
    """Returns the contents of the run's summary.json."""
    hosts.join(config.hosts, config.devices)
    folder = RunFolder(str(config.out))
    claim = folder.claimed() if hosts.is_writer() else contextlib.nullcontext()
    with claim, explained_failures(config):
        setup = Experiment(run_record.continued(folder, config), folder, opener)
        return _summarise(setup, folder, _train(setup, folder))


def _train(setup: Experiment, folder: RunFolder) -> ServerState:
    config, state = setup.config, _starting_state(setup, folder)
    resumed, signalled = int(state.round), 0
    with contextlib.ExitStack() as stack:
        signals, record = stack.enter_context(deferred_signals()), None
        if hosts.is_writer():
            record = stack.enter_context(recording(setup, folder, resumed))
        rounds = take_rounds(setup.algorithm, state, setup.waves, setup.key, config.rounds)
        for finished in stack.enter_context(contextlib.closing(rounds)):
            if config.diagnostics.every and finished.number % config.diagnostics.every == 0:
                finished.layers.update(setup.diagnose(state))
            number, state = finished.number, finished.state
            if number % config.evaluation.every == 0 and setup.corpus.dev:
                scores = Transcripts.of(setup.corpus.dev, setup.decoder, state.params).scores()
                finished.metrics.update(dev_wer=scores["wer"], dev_cer=scores["cer"])
            signalled = max(hosts.gather(max(signals, default=0)))
            if record:
                record(finished, bool(signalled) or number == config.rounds)
            if signalled:
                break
    hosts.gather(None)  # A process that left before the save was done would abort the writer.
    if signalled:
        raise Interrupted(signalled, f"Saved round {number}. The same command resumes.")
    return state


def _starting_state(setup: Experiment, folder: RunFolder) -> ServerState:
    """Checks that the run may go on from there, and only then writes to its folder."""
    config = setup.config
    stored = (
        read_state(folder.checkpoints, setup.state_shapes())
        if saved_rounds(folder.checkpoints)
        else None
    )
    resumed = 0 if stored is None else int(stored.round)
    if resumed > config.rounds:
        raise UsageError(
            f"{folder.path} has taken {resumed} rounds, more than rounds={config.rounds}. "
            "Raise `rounds`, or choose another `out`."
        )
    if config.privacy.secret_seed:
        setup.ledger.lost_rounds += max(folder.last_logged_round() - resumed, 0)
    setup.ledger.check(config.rounds)
    if config.server.learning_rate and not build_schedule(config.server, config.rounds)(
        config.rounds - 1
    ):
        log.warning("The learning rate will have decayed to 0: the last rounds change nothing.")
    mine = [resumed, setup.corpus.report["fingerprint"], run_record.defining_settings(config)]
    if any(other != mine for other in hosts.gather(mine)):
        raise UsageError(
            "The processes differ in their settings, corpus or checkpoints. Give all the same "
            "command, and an `out` that all of them can read."
        )
    state = setup.initial_state() if stored is None else replicate(stored, setup.mesh)
    if hosts.is_writer():
        run_record.write_start(folder, setup)
        log.info("%s", _introduction(setup, folder, resumed))
    return state


def _summarise(setup: Experiment, folder: RunFolder, state: ServerState) -> dict[str, Any]:
    corpus = setup.corpus
    summary = {
        "out": str(folder.path),
        "rounds": setup.config.rounds,
        "synthetic": corpus.report["synthetic"],
        "parameters": setup.task.parameter_count,
        "population": len(corpus.train.speakers),
    }
    for role, utterances in (("dev", corpus.dev), ("test", corpus.test)):
        if utterances:
            transcripts = Transcripts.of(utterances, setup.decoder, state.params)
            summary[role] = transcripts.scores()
            if hosts.is_writer():
                transcripts.save(folder.hypotheses / f"{getattr(setup.config.splits, role)}.jsonl")
    summary["privacy"] = setup.ledger.summary(setup.config.rounds)
    if not hosts.is_writer():
        return summary
    return write_json(folder.summary, summary | {"speed": speed_summary(folder)})


def _introduction(setup: Experiment, folder: RunFolder, resumed: int) -> str:
    report, speakers = setup.corpus.report, len(setup.corpus.train.speakers)
    speech = "synthetic speech" if report["synthetic"] else report["kind"]
    return (
        f"{setup.task.parameter_count:,} parameters, {speakers:,} speakers of {speech}, "
        f"{setup.mesh.size} × {setup.mesh.local_devices[0].device_kind}. "
        + (f"Resuming {folder.path} after round {resumed}." if resumed else "Compiling.")
    )
