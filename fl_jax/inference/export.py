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
from fl_jax.inference.model_card import model_card, privacy_record
from fl_jax.models.pretrained.checkpoint import (
    CONFIG,
    PRIVACY,
    WEIGHTS,
)
from fl_jax.runs.exports import EXPORT_FORMAT, EXPORT_KEY
from fl_jax.sources.trained_run import TrainedRun


def export(run: str | Path, out: str | Path) -> dict[str, Any]:
    """Returns the contents of the export's privacy.json. `out` appears whole or not at all."""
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
