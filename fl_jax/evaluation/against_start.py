"""Refuses to export a model that training has made worse."""

from typing import Any

from fl_jax.errors import UsageError
from fl_jax.evaluation.loaded_model import OnDevices
from fl_jax.evaluation.scored_split import split_of_run
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.execution.placement import Placement
from fl_jax.runs.stored_run import TrainedRun
from fl_jax.speech.scores.speaker_errors import change_text, is_clearly_worse, paired


def refuse_if_worse(run: TrainedRun) -> None:
    if (change := _change_on_dev(run)) and is_clearly_worse(change):
        raise UsageError(
            f"{run.folder.path} is worse than the model that it began from: dev WER went "
            f"{change_text(change)}.\nTrain with more speakers, fewer trained weights or a lower "
            "server.learning_rate. To export it all the same, add --allow-worse."
        )


def _change_on_dev(run: TrainedRun) -> dict[str, Any] | None:
    """Since its start, if that was scored. A refusal has no noise, so no client has a say in it."""
    if not (path := run.folder.start_hypotheses["dev"]).exists():
        return None
    start = Transcripts.load(path)
    if not (others := _unprotected(run, start.speaker_errors.names)):
        return None
    summary = run.folder.read_summary()  # It may be of other weights than these.
    is_alike = not run.config.local and others == start.speaker_errors.names
    if summary and summary["rounds"] == run.round and is_alike:
        return summary.get("start", {}).get("dev", {}).get("change")
    try:
        speech = split_of_run(run, None, str(run.config.splits.dev))
        placed = OnDevices.of(run.model, str(run.folder.path), Placement.on_first(None))
        # The rules of scoring may have changed since.
        before = speech.transcripts([row["raw_hypothesis"] for row in start.rows])
        after = speech.transcripts(placed.hypotheses(speech.utterances))
        return paired(before.speaker_errors.only(others), after.speaker_errors.only(others))
    except ValueError as error:
        raise UsageError(
            f"{run.folder.path} has to be compared with its start on dev, and cannot be: {error}\n"
            "Finish the run, put its corpus back, or add --allow-worse."
        ) from error


def _unprotected(run: TrainedRun, dev: list[str]) -> list[str]:
    """Those of the dev speakers who are known to be nobody whom the export's ε covers."""
    if run.ledger.if_published().epsilon is None:
        return dev
    unnamed = f"{run.recorded.splits.dev}/"  # So begins the name of an utterance without a speaker.
    clients = run.lineage.names()
    return [name for name in dev if name not in clients and not name.startswith(unnamed)]
