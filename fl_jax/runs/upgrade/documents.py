"""The JSON of older runs and exports, as today's code would have written it."""

import contextlib
import dataclasses
from collections.abc import Sequence

from fl_jax.config import plugins
from fl_jax.config.settings import Config, Partition
from fl_jax.data.corpus import read_report
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.speakers.split_people import alike
from fl_jax.privacy.accounting.mechanism import Mechanism, PrivacyParameters
from fl_jax.runs.checkpoints import ledger_path
from fl_jax.runs.files import from_json, read_json
from fl_jax.runs.folder import Json, RunFolder
from fl_jax.runs.upgrade import format1, lost_rounds


def record(folder: RunFolder) -> Json:
    """The contents of run.json."""
    content = folder.read_record()
    if content["format_version"] >= 4:
        return content
    lines = content["config"] if "config" in content else format1.config_lines(folder)
    # Up to format 3, each share of the speakers was rounded to a count.
    return {"sources": {}} | content | {"config": [*lines, "partition.shares: by_count"]}


def held_out(record: Json, config: Config) -> list[str]:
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


def ledger(content: Json, furthest_round: int) -> Json:
    """Of format 2 or later. Format 1 needs the run's other files: see `format1`."""
    if content["format_version"] >= 4:
        return content
    stretches = content.get("lost_stretches") or list(filter(None, [content["lost_rounds"]]))
    repeats = []
    if stretches and content["terms"]["noise_multiplier"]:
        rounds = max(content["rounds"], furthest_round, 1)
        kept = from_json(PrivacyParameters, content["terms"]).mechanism(rounds)
        repeats = list(map(dataclasses.asdict, lost_rounds.as_mechanisms(kept, stretches)))
    inherited = [each for stored in content["inherited"] for each in _mechanisms(stored)]
    renewed = {"inherited": inherited, "repeats": repeats, "repeated_rounds": stretches}
    return content | renewed


def lineage(content: Json) -> Json:
    """The part of ledger.json that names speakers."""
    if content["format_version"] >= 4:
        return content
    earlier = [each for use in content["earlier"] for each in _one_for_each_mechanism(use)]
    return _with_looks_split(content) | {"earlier": list(map(_with_looks_split, earlier))}


def trainings(privacy: Json) -> list[Json]:
    """Those in an export's privacy.json. One on a corpus that looked split has no guarantee."""
    return [
        {"canaries": 0} | each | ({"mechanism": None} if training.get("looks_split") else {})
        for training in privacy.get("trainings", ())
        for each in _one_for_each_mechanism(training)
    ]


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


def _one_for_each_mechanism(use: Json) -> list[Json]:
    if use["mechanism"] is None:
        return [use]
    return [use | {"mechanism": each} for each in _mechanisms(use["mechanism"])]


def _mechanisms(stored: Json) -> list[Json]:
    fields = dict(stored)
    stretches = fields.pop("lost", ())
    kept = from_json(Mechanism, fields)
    return list(map(dataclasses.asdict, [*lost_rounds.as_mechanisms(kept, stretches), kept]))


def _with_looks_split(use: Json) -> Json:
    """Before format 3 it was not recorded, and the names may still show it."""
    return use if "looks_split" in use else use | {"looks_split": any(alike(use["speakers"] or ()))}
