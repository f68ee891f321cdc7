"""What an export's privacy.json says of the trainings behind it, for a run that starts there."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from fl_jax.errors import UsageError
from fl_jax.models.pretrained.checkpoint import EXPORT_KEY, PRIVACY, Checkpoint
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.runs.files import from_json
from fl_jax.runs.ledger.lineage import SpeakerUse
from fl_jax.runs.upgrade import documents

log = logging.getLogger(__name__)

EXPORT_FORMAT = 4


def trainings(uses: Iterable[SpeakerUse]) -> list[dict[str, Any]]:
    """Without the speakers, and without the folders."""
    return [
        {
            "mechanism": None if use.mechanism is None else dataclasses.asdict(use.mechanism),
            "secret_seed": use.secret,
            "canaries": use.canaries,
        }
        for use in uses
    ]


def require_known_format(export: Checkpoint) -> None:
    found = export.config.get(EXPORT_KEY, EXPORT_FORMAT)
    if found not in range(1, EXPORT_FORMAT + 1):
        raise UsageError(
            f"{export.source.name} is an export of format {found}, and this fl-jax reads up to "
            f"{EXPORT_FORMAT}. Upgrade fl-jax."
        )


def exported_uses(checkpoint: Checkpoint) -> list[SpeakerUse]:
    """There are none behind a public model. Weights that no record describes have no guarantee."""
    name, record = checkpoint.source.name, checkpoint.document(PRIVACY)
    if EXPORT_KEY not in checkpoint.config and "trainings" not in record:
        return []
    if record.get("weights_sha256") != checkpoint.source.weights_sha256:
        why = " They are damaged or changed since their export." if checkpoint.altered else ""
        log.warning("%s has no %s for the weights that it now holds.%s", name, PRIVACY, why)
        record = {}
    try:
        uses = [_use(name, training) for training in documents.trainings(record)]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{name}: {PRIVACY} is damaged. Export or copy it again.") from error
    return uses or [SpeakerUse(name, None, mechanism=None)]


def _use(name: str, training: dict[str, Any]) -> SpeakerUse:
    mechanism = training["mechanism"] and from_json(Mechanism, training["mechanism"])
    return SpeakerUse(name, None, mechanism, training["secret_seed"], canaries=training["canaries"])
