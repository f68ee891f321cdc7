"""Keeps a ledger in ledger.json, a copy inside each checkpoint, and its choice in choice.json.

ledger.json is written before a checkpoint is, so it never counts fewer rounds than any weights
have taken. The copy appears together with its weights, and outlives a lost ledger.json.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fl_jax.config.settings import Config
from fl_jax.errors import UsageError
from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.runs.checkpoints import ledger_path, saved_rounds
from fl_jax.runs.files import FORMAT_VERSION, DamagedFile, from_json, read_json, write_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.lineage import Choice, Lineage
from fl_jax.runs.upgrade import documents, format1

log = logging.getLogger(__name__)


def save_ledger(folder: RunFolder, ledger: Ledger, lineage: Lineage) -> None:
    write_json(folder.ledger, _sealed(ledger, **dataclasses.asdict(lineage)))


def save_choice(folder: RunFolder, choice: Choice) -> None:
    write_json(folder.choice, dataclasses.asdict(choice))


def for_checkpoint(ledger: Ledger) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION} | _sealed(ledger)


def read_stored(folder: RunFolder) -> tuple[dict[str, Any], Lineage]:
    """The contents of ledger.json, in any format, and the lineage in it."""
    content = read_json(folder.ledger, "speakers", "earlier")
    if content["format_version"] > 1 or "checksum" in content:  # Format 1 had none.
        _check_seal(content, folder.ledger)
    try:
        return content, from_json(Lineage, documents.lineage(content), ignore_others=True)
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFile(folder.ledger) from error


def read_ledger(folder: RunFolder, recorded: Config) -> Ledger:
    """With every round that any file of the run shows, in case ledger.json is an older copy."""
    copies = list(_checkpoint_copies(folder))
    logged, exported = folder.last_logged_round(), folder.last_exported_round()
    furthest_round = max(logged, exported, *saved_rounds(folder.checkpoints))
    try:
        content, lineage = read_stored(folder)
        if content["format_version"] == 1:
            ledger = format1.ledger(content, lineage, folder, recorded)
        else:
            ledger = _ledger_in(content, furthest_round)
    except DamagedFile as error:
        if not copies:
            raise
        log.warning("%s Until then, ε is read from the newest checkpoint.", error)
        ledger = copies[0]
    for copy in copies:
        if not ledger.is_same_run(copy):
            raise UsageError(
                f"The checkpoints in {folder.path} were not written by the run that its "
                "ledger.json describes. Put each run's own files back."
            )
        if sum(copy.repeated_rounds) > sum(ledger.repeated_rounds):
            ledger = copy
    choice = _read_choice(folder, is_trial=recorded.privacy.searched)
    return dataclasses.replace(ledger.through(furthest_round), choice=choice)


def _ledger_in(content: dict[str, Any], furthest_round: int = 0) -> Ledger:
    content = documents.ledger(content, furthest_round)
    return from_json(Ledger, content | {"parameters": content["terms"]}, ignore_others=True)


def _checkpoint_copies(folder: RunFolder) -> Iterator[Ledger]:
    """Those that can be read, newest first."""
    for number in reversed(saved_rounds(folder.checkpoints)):
        path = ledger_path(folder.checkpoints, number)
        with contextlib.suppress(DamagedFile):
            content = read_json(path)
            _check_seal(content, path)
            yield _ledger_in(content)


def _read_choice(folder: RunFolder, is_trial: bool) -> Choice | None:
    if not folder.choice.exists():
        return Choice(void=Reason.NOT_CHOSEN) if is_trial else None
    names = [field.name for field in dataclasses.fields(Choice)]
    return from_json(Choice, read_json(folder.choice, *names), ignore_others=True)


def _sealed(ledger: Ledger, **lineage: Any) -> dict[str, Any]:
    """The checksum is against damage and edits by hand, not against forgery."""
    fields = dataclasses.asdict(ledger)
    del fields["contradiction"]  # A run that has one is never continued, so never saved.
    del fields["choice"]  # It has a file of its own.
    fields["terms"] = fields.pop("parameters")  # Its name in the file.
    fields |= lineage
    return fields | {"checksum": _checksum(fields)}


def _check_seal(content: dict[str, Any], path: Path) -> None:
    sealed = {key: x for key, x in content.items() if key not in ("format_version", "checksum")}
    if content.get("checksum") != _checksum(sealed):
        raise DamagedFile(path, "It is not as the run wrote it: restore it from a copy.")


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
