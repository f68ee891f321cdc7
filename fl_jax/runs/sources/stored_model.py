"""Opens a MODEL: a run, an export, a folder of transformers or PEFT, or a name on the hub."""

import hashlib
from pathlib import Path

from fl_jax.errors import UsageError
from fl_jax.models.pretrained import peft
from fl_jax.models.pretrained.checkpoint import CONFIG, EXPORT_KEY, OWN_TYPE, PRIVACY
from fl_jax.models.pretrained.reading import is_checkpoint, read_checkpoint
from fl_jax.models.pretrained.screening import screened
from fl_jax.privacy.accounting.caveats import TEACHING
from fl_jax.runs.checkpoints import checksum
from fl_jax.runs.export.trainings import exported_uses, require_known_format
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.lineage import SpeakerUse
from fl_jax.runs.sources.model_source import ModelSource
from fl_jax.runs.sources.own_model import OwnModel
from fl_jax.runs.sources.public_model import PublicModel
from fl_jax.runs.stored_run import TrainedRun

MODEL_KEYS = ("init_from", "teacher")
SOURCE_KEYS = (*MODEL_KEYS, "tokenizer.text", "tokenizer.model")


class StoredModel:
    """Its `digest` tells a model that has moved from another. Only a run has a `run`."""

    def __init__(self, name: str | Path) -> None:
        self.name, self.run = str(name), None
        folder = RunFolder(name)
        if is_checkpoint(name) and not folder.record.exists():
            self._saved = read_checkpoint(name)
            require_known_format(self._saved)
            self.digest = self._saved.source.sha256
        elif any(path.exists() for path in (folder.record, folder.ledger, folder.checkpoints)):
            self.run = TrainedRun(name)
            self.digest = f"{checksum(self.run.weights):08x}"
            if self.run.blank_offset:
                self.digest += f"{self.run.blank_offset:+g}"
        else:
            raise UsageError(
                f"{name} is not a run folder or a saved model: it has neither run.json nor "
                f"{CONFIG}.\nGive such a folder, or hf:ORG/NAME for a model on the hub."
            )

    def require_unaltered(self) -> None:
        """For what uses its weights as they are. A run may start from any."""
        if not self.run and (export := self._saved.altered):
            raise UsageError(
                f"The weights of {export} are damaged or changed: their SHA-256 is not the one in "
                f"its {PRIVACY}.\nCopy or export it again. If you changed them on purpose, move "
                f"{PRIVACY} out of the folder, since it no longer holds for them."
            )

    def content(self) -> ModelSource:
        if self.run:
            return self.run.model
        if self._saved.config["model_type"] == OWN_TYPE:
            return OwnModel.from_export(self._saved)
        is_tuned = EXPORT_KEY in self._saved.config
        exported = self._saved.document(PRIVACY).get("weights_sha256")
        is_whole = peft.CONFIG not in self._saved.files
        is_our_own = is_tuned and is_whole and exported == self._saved.source.weights_sha256
        return PublicModel(self._saved if is_our_own else screened(self._saved), is_tuned)

    @property
    def has_learnt_from_public_model(self) -> bool:
        """Also through a teacher of its own, or of an earlier run's."""
        if self.run:
            return self.run.lineage.pretrained
        not_covered = self._saved.document(PRIVACY).get("not_covered", ())
        return any(str(item).startswith(TEACHING) for item in not_covered)

    def speaker_uses(self) -> list[SpeakerUse]:
        """What a run that starts from it inherits."""
        return self.run.speaker_uses() if self.run else exported_uses(self._saved)


def digest_at(key: str, path: str) -> str | None:
    """Of what one of `SOURCE_KEYS` names, which tells a moved file from another. None if absent."""
    try:
        if key in MODEL_KEYS:
            return StoredModel(path).digest
        return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()
    except (OSError, UsageError):
        return None
