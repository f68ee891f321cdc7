"""Runs an experiment to its end, from its start or from its newest checkpoint."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_jax.errors import UsageError
from fl_jax.federated.round import ServerState
from fl_jax.federated.seeds import Purpose, seed_key
from fl_jax.federated.sharding import replicate
from fl_jax.privacy.statement import rounded_up
from fl_jax.training import run_record
from fl_jax.training.checkpoints import CheckpointWriter, read_state, saved_rounds
from fl_jax.training.config_files import load_config
from fl_jax.training.evaluation import Transcripts
from fl_jax.training.experiment import Experiment
from fl_jax.training.interrupts import Interrupted, deferred_signals
from fl_jax.training.progress import progress_bar
from fl_jax.training.rounds import take_rounds
from fl_jax.training.run_folder import RoundLog, RunFolder, read_lines, write_json

log = logging.getLogger(__name__)

_EPSILON_UPDATES = 50


def run(experiment: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Trains, tests, and returns the contents of the run's summary.json.

    Args:
      experiment: A shipped name or a YAML file.
      overrides: Settings such as "rounds=10".
    """
    config = load_config(experiment, overrides)
    folder = RunFolder(str(config.out))
    setup = Experiment(run_record.continued(folder, config))
    with folder.claimed():
        state = setup.initial_state()
        if saved_rounds(folder.checkpoints):
            state = replicate(read_state(folder.checkpoints, state), setup.mesh)
        if state.round > config.rounds:
            raise UsageError(
                f"{folder.path} has taken {state.round} rounds, more than rounds={config.rounds}. "
                "Raise `rounds`, or choose another `out`."
            )
        run_record.write_start(folder, setup)
        log.info("%s", _introduction(setup, folder, int(state.round)))
        if state.round < config.rounds:
            folder.summary.unlink(missing_ok=True)
            state = _train(setup, folder, state)
        return _summarise(setup, folder, state)


def _train(setup: Experiment, folder: RunFolder, state: ServerState) -> ServerState:
    config, resumed = setup.config, int(state.round)
    metrics_log, speed_log = RoundLog(folder.metrics, resumed), RoundLog(folder.speed, resumed)
    key = seed_key(config.seed, Purpose.ROUNDS)
    epsilon = functools.cache(lambda rounds: setup.privacy(rounds)["epsilon"])
    epsilon_step, wer = -(-config.rounds // _EPSILON_UPDATES), None
    with (
        deferred_signals() as signals,
        CheckpointWriter(folder.checkpoints, config.checkpoint.keep, resumed) as checkpoints,
        progress_bar("round") as update,
        contextlib.closing(
            take_rounds(setup.algorithm, state, setup.waves, key, config.rounds)
        ) as rounds,
    ):
        for finished in rounds:
            number, state, line = finished.number, finished.state, finished.metrics
            if number % config.evaluation.every == 0:
                line["epsilon"] = epsilon(number)
                if setup.dev:
                    scores = Transcripts.of(setup.dev, setup.decoder, state.params).scores()
                    wer = line["dev_wer"] = scores["wer"]
                    line["dev_cer"] = scores["cer"]
            stopping = bool(signals) and number < config.rounds
            saving = number % config.checkpoint.every == 0 or number == config.rounds or stopping
            metrics_log.append(line, durable=saving)
            speed_log.append(finished.speed)
            if saving:
                checkpoints.save(number, state)
            # ε of a slightly later round bounds this one's, and needs computing less often.
            ahead = min(-(-number // epsilon_step) * epsilon_step, config.rounds)
            update(number, config.rounds, _status(line["loss"], wer, epsilon(ahead)))
            if stopping:
                raise Interrupted(signals[0], f"Saved round {number}. The same command resumes.")
    return state


def _summarise(setup: Experiment, folder: RunFolder, state: ServerState) -> dict[str, Any]:
    summary = {
        "out": str(folder.path),
        "rounds": setup.config.rounds,
        "synthetic": setup.corpus["synthetic"],
        "parameters": setup.task.parameter_count,
        "population": len(setup.clients),
    }
    for name, utterances in (("dev", setup.dev), ("test", setup.test)):
        if utterances:
            transcripts = Transcripts.of(utterances, setup.decoder, state.params)
            transcripts.save(folder.hypotheses / f"{name}.jsonl")
            summary[name] = transcripts.scores()
    summary["privacy"] = setup.privacy(setup.config.rounds)
    summary["speed"] = _speed(read_lines(folder.speed))
    return write_json(folder.summary, summary)


def _speed(lines: list[dict[str, Any]]) -> dict[str, float]:
    seconds, waiting, audio, computed = (
        sum(line[key] for line in lines)
        for key in ("seconds", "waiting_seconds", "audio_seconds", "computed_seconds")
    )
    return {
        "seconds": seconds,
        "audio_seconds_per_second": audio / seconds if seconds else 0.0,
        "waiting_share": waiting / seconds if seconds else 0.0,
        "padding_share": 1 - audio / computed if computed else 0.0,
    }


def _introduction(setup: Experiment, folder: RunFolder, resumed: int) -> str:
    speech = "synthetic speech" if setup.corpus["synthetic"] else setup.corpus["kind"]
    return (
        f"{setup.task.parameter_count:,} parameters, {len(setup.clients):,} clients of {speech}, "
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
