"""Writes a run's model, and nothing else of the run, as a folder that can be published."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fl_jax.errors import UsageError, writing
from fl_jax.models.pretrained import peft
from fl_jax.models.pretrained.checkpoint import CONFIG, EXPORT_KEY, PRIVACY, WEIGHTS
from fl_jax.paths import local_path
from fl_jax.runs.export.model_card import model_card, privacy_record
from fl_jax.runs.export.trainings import EXPORT_FORMAT
from fl_jax.runs.files import read_json
from fl_jax.runs.own_files import is_study_folder
from fl_jax.runs.sources.model_source import ExportFiles
from fl_jax.runs.stored_run import TrainedRun


def export(
    run: str | Path,
    out: str | Path,
    check: Callable[[TrainedRun], None] | None,
    *,
    adapter: bool = False,
) -> dict[str, Any]:
    """Returns the contents of the export's privacy.json. `out` appears whole or not at all.

    Args:
      check: It may refuse the model, once that is read and before anything is written.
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
    if check:
        check(trained)
    files, weights_file = _model_files(exported)
    privacy = privacy_record(trained, hashlib.sha256(files[weights_file]).hexdigest())
    library = "peft" if adapter else "transformers" if trained.model.is_pretrained else None
    files[PRIVACY] = _json(privacy)
    files["README.md"] = model_card(privacy, library, weights_file).encode()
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
    contiguous = {name: np.asarray(x, order="C") for name, x in exported.weights.items()}
    contents = _json(config), safetensors.numpy.save(contiguous, notes)
    return exported.files | dict(zip(names, contents, strict=True)), names[1]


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
