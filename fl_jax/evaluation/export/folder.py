"""Writes a run's model, and nothing else of the run, as a folder that can be published."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fl_jax.errors import UsageError, writing
from fl_jax.evaluation.export.model_card import model_card, privacy_record
from fl_jax.evaluation.on_devices import OnDevices
from fl_jax.evaluation.scored_split import split_of_run
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.execution.placement import Placement
from fl_jax.models.pretrained import peft
from fl_jax.models.pretrained.checkpoint import CONFIG, EXPORT_KEY, PRIVACY, WEIGHTS
from fl_jax.paths import local_path
from fl_jax.runs.exports import EXPORT_FORMAT
from fl_jax.runs.files import read_json
from fl_jax.runs.sources.model_source import ExportFiles
from fl_jax.runs.stored.ownership import is_study_folder
from fl_jax.runs.trained_run import TrainedRun
from fl_jax.speech.scores.speaker_errors import change_text, is_clearly_worse, paired


def export(
    run: str | Path, out: str | Path, *, allow_worse: bool = False, adapter: bool = False
) -> dict[str, Any]:
    """Returns the contents of the export's privacy.json. `out` appears whole or not at all.

    Args:
      allow_worse: Export it even if it is clearly worse on dev than its starting model.
      adapter: Write only what the run has changed, as a LoRA adapter for PEFT.
    """
    out = local_path(out).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out == Path.cwd()):
        raise UsageError(f"{out} exists and is not an empty folder. Pick a new one.")
    # The weights are read before the ledger, which in a run that goes on can then only be ahead.
    trained = TrainedRun(run)
    _refuse_losing_trial(trained)
    exported = trained.model.as_adapter() if adapter else trained.model.for_export()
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
    files, weights_file = _model_files(exported)
    privacy = privacy_record(trained, hashlib.sha256(files[weights_file]).hexdigest())
    library = "peft" if adapter else "transformers" if trained.model.is_pretrained else None
    files |= {
        PRIVACY: _json(privacy),
        "README.md": model_card(privacy, library, weights_file).encode(),
    }
    mark = trained.folder.exporting(trained.round)
    with writing(out, ", or pick another folder"):
        _write_folder(out, files, mark if trained.ledger.secret_check else contextlib.nullcontext())
    return privacy


def _refuse_losing_trial(run: TrainedRun) -> None:
    """The total ε of a random search holds only while its best trial alone is shown."""
    path = run.folder.path.resolve()
    if not (run.lineage.searched and is_study_folder(study := path.parent.parent)):
        return
    shown = {row["folder"] for row in read_json(study / "study.json", "runs")["runs"]}
    if path.relative_to(study).as_posix() not in shown:
        raise UsageError(
            f"{run.folder.path} is not the best trial of a finished random search, and to publish "
            f"it would void the study's total ε. Export the `folder` in {study / 'runs.csv'}."
        )


def _model_files(exported: ExportFiles) -> tuple[dict[str, bytes], str]:
    """The files, and the name of the one with the weights."""
    config, notes, names = exported.config, {"format": "pt"}, (CONFIG, WEIGHTS)
    if exported.base_sha256 is None:
        config = config | {EXPORT_KEY: EXPORT_FORMAT}
    else:  # PEFT warns of any key in its config that it does not know.
        notes |= {EXPORT_KEY: str(EXPORT_FORMAT), peft.BASE_KEY: exported.base_sha256}
        names = (peft.CONFIG, peft.WEIGHTS)
    contiguous = {name: np.ascontiguousarray(x) for name, x in exported.weights.items()}
    contents = _json(config), safetensors.numpy.save(contiguous, notes)
    return exported.files | dict(zip(names, contents, strict=True)), names[1]


def _change_on_dev(run: TrainedRun) -> dict[str, Any] | None:
    """Since its start, if that was scored. A refusal has no noise, so no client has a say in it."""
    if not (path := run.folder.start_hypotheses["dev"]).exists():
        return None
    start = Transcripts.load(path)
    if not (others := _unprotected(run, start.speaker_errors.names)):
        return None
    summary = run.folder.read_summary()  # It may be of other weights than these.
    if (
        summary
        and summary["rounds"] == run.round
        and not run.config.local
        and others == start.speaker_errors.names
    ):
        return summary.get("start", {}).get("dev", {}).get("change")
    try:
        speech = split_of_run(run, None, str(run.config.splits.dev))
        placed = OnDevices.of(run.model, str(run.folder.path), Placement.on_first(None))
        # The rules of scoring may have changed since.
        hypotheses = (
            [row["raw_hypothesis"] for row in start.rows],
            placed.hypotheses(speech.utterances),
        )
        return paired(*(speech.transcripts(x).speaker_errors.only(others) for x in hypotheses))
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


def _write_folder(
    out: Path, files: Mapping[str, bytes], mark: contextlib.AbstractContextManager
) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".incomplete", f".{out.name}.", out.parent) as temporary:
        # One level down, because a temporary directory is readable by its owner alone.
        folder = Path(temporary, "export")
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        with mark:
            folder.rename(out)


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
