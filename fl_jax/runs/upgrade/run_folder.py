"""What an older run folder means today, where that takes more than one of its files."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from fl_jax.config import plugins
from fl_jax.config.settings import Config, Partition
from fl_jax.config.values import from_yaml
from fl_jax.data.corpus import read_report
from fl_jax.data_prep.errors import CorpusError
from fl_jax.runs.checkpoints import ledger_path
from fl_jax.runs.files import read_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger import ledger_files
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.upgrade import documents, format1, lost_rounds


def record(folder: RunFolder) -> dict[str, Any]:
    """The contents of run.json."""
    content = folder.read_record()
    if content["format_version"] >= 4:
        return content
    lines = content["config"] if "config" in content else format1.config_lines(folder)
    # Up to format 3, each share of the speakers was rounded to a count.
    return {"sources": {}} | content | {"config": [*lines, "partition.shares: by_count"]}


def held_out(record: dict[str, Any], config: Config) -> list[str]:
    """Formats 1 and 2 did not record it. Without their corpus, only an unusual partition hints."""
    if "held_out" in record or not config.data:
        return record.get("held_out", [])
    with contextlib.suppress(CorpusError):
        report = read_report(config.data)
        if report["fingerprint"] == record["corpus"]["fingerprint"]:
            return [name for name in ("dev", "test") if name not in report["splits"]]
    own, usual = config.partition, Partition()
    is_usual = (own.seed, own.held_out_share) == (usual.seed, usual.held_out_share)
    return [] if is_usual else ["dev", "test"]


def normalizer(folder: RunFolder, record: dict[str, Any]) -> str:
    """That of the run's scores. Up to format 3, they did not name one."""
    summary = folder.read_summary()
    return (summary["test"] if summary else record).get("normalizer", documents.UNNAMED_NORMALIZER)


def ledger(folder: RunFolder, record: dict[str, Any]) -> Ledger:
    """That of ledger.json."""
    content, lineage = ledger_files.read_stored(folder)
    if content["format_version"] > 1:
        return ledger_files.from_json(content, ledger_files.furthest_round(folder))
    config = from_yaml("\n".join(record["config"]), f"{folder.record}: ")
    return format1.ledger(content, lineage, folder, config)


def ledger_to_go_on(ledger: Ledger, resumed: int, rounds: int) -> Ledger:
    """Up to format 3, a secret seed was not kept, and rounds past the checkpoint counted twice."""
    if not ledger.needs_secret or ledger.secret_check is not None:
        return ledger
    stretches = ledger.repeated_rounds
    if ledger.rounds > resumed:
        stretches = (*stretches, ledger.rounds - resumed)
    repeats = lost_rounds.as_mechanisms(ledger.parameters.mechanism(rounds), stretches)
    return dataclasses.replace(
        ledger, rounds=resumed, repeated_rounds=stretches, repeats=tuple(repeats)
    )


def has_stacked_buffers(
    folder: RunFolder, checkpoint: int, config: Config, frozen: Sequence[str]
) -> bool:
    """Whether that checkpoint has the buffers of correlated noise in the order of stacked blocks.

    Format 3 stored them as the round held them. It stacked blocks only where nothing was frozen,
    and no user's code saw the weights.
    """
    version = read_json(ledger_path(folder.checkpoints, checkpoint))["format_version"]
    parts = (config.clipping.kind, config.client.optimizer, config.server.optimizer)
    is_seen = config.aggregator.kind is not None or any(map(plugins.is_import_path, parts))
    return version < 4 and not (frozen or is_seen)


def has_its_own_out(folder: RunFolder, recorded: Config, followed: Config, given: Config) -> bool:
    """`followed` is `recorded`, with the paths that moved along with the run."""
    if "config" in folder.read_record():
        return given.out == recorded.out
    return format1.has_its_own_out(folder, given, has_corpus_moved=followed.data != recorded.data)
