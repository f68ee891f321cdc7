"""Runs an experiment to its end, from its start or from its newest checkpoint."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.errors import UsageError
from fl_jax.federated.round import ServerState
from fl_jax.federated.sharding import replicate
from fl_jax.privacy.statement import rounded_up
from fl_jax.training import run_record
from fl_jax.training.checkpoints import CheckpointWriter, read_state, saved_rounds
from fl_jax.training.config_files import load_config
from fl_jax.training.evaluation import Transcripts
from fl_jax.training.experiment import Experiment
from fl_jax.training.interrupts import Interrupted, deferred_signals
from fl_jax.training.logs import Logs, speed_summary
from fl_jax.training.progress import progress_bar
from fl_jax.training.rounds import take_rounds
from fl_jax.training.run_folder import RunFolder, read_lines, write_json

log = logging.getLogger(__name__)

_EPSILON_UPDATES = 50


def run(experiment: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Trains, tests, and returns the contents of the run's summary.json. Call it again to resume.

    Args:
      experiment: A shipped name or a YAML file.
      overrides: Settings such as "rounds=10".

    Raises:
      UsageError: A setting or a file is wrong.
    """
    config = load_config(experiment, overrides)
    folder = RunFolder(str(config.out))
    with folder.claimed():
        setup = Experiment(run_record.continued(folder, config), folder)
        state = setup.initial_state()
        if saved_rounds(folder.checkpoints):
            state = replicate(read_state(folder.checkpoints, state), setup.mesh)
        resumed = int(state.round)
        if resumed > config.rounds:
            raise UsageError(
                f"{folder.path} has taken {resumed} rounds, more than rounds={config.rounds}. "
                "Raise `rounds`, or choose another `out`."
            )
        if config.privacy.secret_seed:
            written = [line["round"] for line in read_lines(folder.metrics)]
            setup.ledger.lost_rounds += max([resumed, *written]) - resumed
        setup.ledger.check_target(config.rounds)
        run_record.write_start(folder, setup)
        log.info("%s", _introduction(setup, folder, resumed))
        with Logs(folder, resumed) as logs:
            if resumed < config.rounds:
                folder.summary.unlink(missing_ok=True)
                state = _train(setup, folder, logs, state)
        return _summarise(setup, folder, state)


def _train(setup: Experiment, folder: RunFolder, logs: Logs, state: ServerState) -> ServerState:
    config, dev = setup.config, setup.corpus.dev
    epsilon = functools.cache(lambda rounds: setup.ledger.guarantee(rounds)["epsilon"])
    epsilon_step, wer = -(-config.rounds // _EPSILON_UPDATES), None
    rounds = take_rounds(setup.algorithm, state, setup.waves, setup.key, config.rounds)
    with (
        deferred_signals() as signals,
        CheckpointWriter(folder.checkpoints, config.checkpoint.keep, int(state.round)) as saver,
        progress_bar("round") as update,
        contextlib.closing(rounds),
    ):
        for finished in rounds:
            number, state, line = finished.number, finished.state, finished.metrics
            if number % config.evaluation.every == 0:
                line["epsilon"] = epsilon(number)
                if dev:
                    scores = Transcripts.of(dev, setup.decoder, state.params).scores()
                    wer = line["dev_wer"] = scores["wer"]
                    line["dev_cer"] = scores["cer"]
            stopping = bool(signals)
            saving = number % config.checkpoint.every == 0 or number == config.rounds or stopping
            # With a secret seed, the log is the record of which rounds were spent.
            logs.append(line, finished.speed, durable=saving or config.privacy.secret_seed)
            if saving:
                saver.save(number, state)
            # ε of a slightly later round bounds this one's, and needs computing less often.
            ahead = min(-(-number // epsilon_step) * epsilon_step, config.rounds)
            update(number, config.rounds, _status(line["loss"], wer, epsilon(ahead)))
            if stopping:
                raise Interrupted(signals[0], f"Saved round {number}. The same command resumes.")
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
            transcripts.save(folder.hypotheses / f"{getattr(setup.config.splits, role)}.jsonl")
            summary[role] = transcripts.scores()
    summary["privacy"] = setup.ledger.summary(setup.config.rounds)
    summary["speed"] = speed_summary(folder)
    return write_json(folder.summary, summary)


def _introduction(setup: Experiment, folder: RunFolder, resumed: int) -> str:
    report, speakers = setup.corpus.report, len(setup.corpus.train.speakers)
    speech = "synthetic speech" if report["synthetic"] else report["kind"]
    return (
        f"{setup.task.parameter_count:,} parameters, {speakers:,} speakers of {speech}, "
        f"{setup.mesh.size} × {setup.mesh.local_devices[0].device_kind}. "
        + (f"Resuming {folder.path} after round {resumed}." if resumed else "Compiling.")
    )


def _status(loss: float, wer: float | None, epsilon: float | None) -> str:
    parts = [
        f"loss {loss:.2f}",
        "" if wer is None else f"dev WER {wer:.1f}%",
        "" if epsilon is None else f"ε ≤ {rounded_up(epsilon)}",
    ]
    return "  ".join(filter(None, parts))
