"""Opens a MODEL: a run, an export, a folder that transformers saved, or a name on the hub."""

import dataclasses
from pathlib import Path

from fl_jax.config.settings import Model
from fl_jax.config.values import build_config
from fl_jax.errors import UsageError
from fl_jax.models.pretrained.checkpoint import (
    CONFIG,
    OWN_TYPE,
    SUBWORDS,
    Checkpoint,
    read_checkpoint,
)
from fl_jax.models.pretrained.families import understood
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.runs.checkpoints import checksum
from fl_jax.runs.exports import exported_uses, require_known_format
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.lineage import SpeakerUse
from fl_jax.speech.tokenizer import Characters, Subwords, Tokenizer
from fl_jax.training.trained_run import OwnModel, TrainedRun


class StoredModel:
    """Its `digest` tells a model that has moved from another. Only a run has a `run`."""

    def __init__(self, name: str | Path) -> None:
        self.name, self.run = str(name), None
        folder = RunFolder(name)
        is_saved = (folder.path / CONFIG).exists() and not folder.record.exists()
        if is_hub_name(name) or is_saved:
            self._saved = read_checkpoint(name)
            require_known_format(self._saved)
            self.digest = self._saved.source.sha256
        elif any(path.exists() for path in (folder.record, folder.ledger, folder.checkpoints)):
            self.run = TrainedRun(name)
            self.digest = f"{checksum(self.run.weights):08x}"
        else:
            raise UsageError(
                f"{name} is not a run folder or a saved model: it has neither run.json nor "
                f"{CONFIG}.\nGive such a folder, or hf:ORG/NAME for a model on the hub."
            )

    def content(self) -> OwnModel | Checkpoint:
        if self.run:
            return self.run.model
        return _own(self._saved) if self._saved.config["model_type"] == OWN_TYPE else self._saved

    def speaker_uses(self) -> list[SpeakerUse]:
        """What a run that starts from it inherits."""
        return self.run.speaker_uses() if self.run else exported_uses(self._saved)


def _own(export: Checkpoint) -> OwnModel:
    with understood(export):
        config = export.config
        # Only the architecture's keys: `custom` would import whatever the file names.
        keys = [field.name for field in dataclasses.fields(Architecture)]
        origin = f"{export.source.name}: "
        settings: Model = build_config(
            (origin, f"model.{k}", config["model"][k]) for k in keys
        ).model
        tokenizer: Tokenizer = Characters(config["letters"])
        if config["tokenizer"] == "sentencepiece":
            tokenizer = Subwords(config["letters"], export.files[SUBWORDS])
    return OwnModel(settings, tokenizer, export.weights)
