"""Writes a run's model, and nothing else of the run, as a folder that can be published."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fl_jax.errors import UsageError
from fl_jax.inference.loaded_model import LoadedModel, decoder_of
from fl_jax.inference.model_card import model_card, privacy_record
from fl_jax.inference.scored_split import split_of_run
from fl_jax.models.pretrained.checkpoint import (
    CONFIG,
    PRIVACY,
    WEIGHTS,
)
from fl_jax.runs.exports import EXPORT_FORMAT, EXPORT_KEY
from fl_jax.scoring.speaker_errors import change_text, is_clearly_worse, paired
from fl_jax.scoring.transcripts import Transcripts
from fl_jax.sources.trained_run import TrainedRun


def export(run: str | Path, out: str | Path, *, allow_worse: bool = False) -> dict[str, Any]:
    """Returns the contents of the export's privacy.json. `out` appears whole or not at all.

    Args:
      allow_worse: Export it even if it is clearly worse on dev than its starting model.
    """
    out = Path(out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out == Path.cwd()):
        raise UsageError(f"{out} exists and is not an empty folder. Remove it, or pick another.")
    # The weights are read before the ledger, which in a run that goes on can then only be ahead.
    trained = TrainedRun(run)
    config, files, weights = trained.model.for_export()
    if not all(np.isfinite(x).all() for x in trained.weights.values()):
        raise UsageError(
            f"{run} has diverged: its weights after round {trained.round} hold NaN or infinity. "
            "Train anew, with lower learning rates."
        )
    if not allow_worse and (change := _change_on_dev(trained)) and is_clearly_worse(change):
        raise UsageError(
            f"{run} is worse than the model that it began from: dev WER went "
            f"{change_text(change)}.\nTrain with more speakers, fewer trained weights or a lower "
            "server.learning_rate. To export it all the same, add --allow-worse."
        )
    contiguous = {name: np.ascontiguousarray(x) for name, x in weights.items()}
    files[WEIGHTS] = safetensors.numpy.save(contiguous, {"format": "pt"})
    privacy = privacy_record(trained, hashlib.sha256(files[WEIGHTS]).hexdigest())
    files |= {
        CONFIG: _json(config | {EXPORT_KEY: EXPORT_FORMAT}),
        PRIVACY: _json(privacy),
        "README.md": model_card(privacy, trained.model.is_pretrained).encode(),
    }
    if trained.ledger.secret_check:
        trained.folder.note_export(trained.round)
    _write_folder(out, files)
    return privacy


def _change_on_dev(run: TrainedRun) -> dict[str, Any] | None:
    """Since its start, if that was scored. A run that has not finished is scored here."""
    if (summary := run.folder.read_summary()) and summary["rounds"] == run.round:
        return summary.get("start", {}).get("dev", {}).get("change")
    if not (path := run.folder.start_hypotheses["dev"]).exists():
        return None
    try:
        speech = split_of_run(run, None, str(run.config.splits.dev))
        model = LoadedModel(run.model, str(run.folder.path), speech.report["language"])
        now = Transcripts.of(speech.utterances, *decoder_of(model), speech.report)
        return paired(Transcripts.load(path).speaker_errors, now.speaker_errors)
    except ValueError as error:
        raise UsageError(
            f"{run.folder.path} has not finished, and cannot be compared with its start on dev: "
            f"{error}\nFinish the run, or add --allow-worse."
        ) from error


def _write_folder(out: Path, files: Mapping[str, bytes]) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".incomplete", f".{out.name}.", out.parent) as temporary:
        # One level down, because a temporary directory is readable by its owner alone.
        folder = Path(temporary, "export")
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        folder.rename(out)


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
