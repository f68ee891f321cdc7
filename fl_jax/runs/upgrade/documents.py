"""The JSON of older runs and exports, as today's code would have written it."""

import dataclasses
from typing import Any

from fl_jax.data_prep.speakers.split_people import alike
from fl_jax.privacy.accounting.mechanism import Mechanism, PrivacyParameters
from fl_jax.runs.upgrade import lost_rounds

Json = dict[str, Any]

# Scores that name no normalizer were taken on the training text, by the rules that made it.
UNNAMED_NORMALIZER = "training"


def is_sealed(ledger: Json) -> bool:
    """Format 1 had no checksum."""
    return ledger["format_version"] > 1 or "checksum" in ledger


def has_counted_rounds(ledger: Json) -> bool:
    return any(ledger.get(key) for key in ("rounds", "lost_rounds", "repeated_rounds"))


def ledger(content: Json, furthest_round: int) -> Json:
    """Of format 2 or later. Format 1 needs the run's other files: see `format1`."""
    if content["format_version"] >= 4:
        return content
    parameters = _with_correlation(content["terms"])
    stretches = content.get("lost_stretches") or list(filter(None, [content["lost_rounds"]]))
    repeats = []
    if stretches and parameters["noise_multiplier"]:
        kept = PrivacyParameters.from_json(parameters).mechanism(
            max(content["rounds"], furthest_round, 1)
        )
        repeats = _as_json(lost_rounds.as_mechanisms(kept, stretches))
    return (
        {"scope": []}
        | content
        | {
            "terms": parameters,
            "inherited": [each for stored in content["inherited"] for each in _mechanisms(stored)],
            "repeated_rounds": stretches,
            "repeats": repeats,
        }
    )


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


def metrics_line(line: Json) -> Json:
    """Up to format 3, a dev score did not name its normalizer."""
    has_score = any(key.startswith("dev_") for key in line)
    return {"dev_normalizer": UNNAMED_NORMALIZER} | line if has_score else line


def speed_line(line: Json) -> Json:
    """Formats 1 and 2 did not measure how busy the devices were, nor format 3 the operations."""
    return (
        dict.fromkeys(["device_work", "device_time", "operations", "useful_operations"], 0) | line
    )


def hypothesis(row: Json) -> Json:
    """Formats 1 and 2 kept only the speaker and the two texts."""
    return {"id": "", "seconds": None, "facts": {}, "normalizer": UNNAMED_NORMALIZER} | row


def _one_for_each_mechanism(use: Json) -> list[Json]:
    if use["mechanism"] is None:
        return [use]
    return [use | {"mechanism": each} for each in _mechanisms(use["mechanism"])]


def _mechanisms(stored: Json) -> list[Json]:
    fields = _with_correlation(stored)
    stretches = fields.pop("lost", ())
    kept = Mechanism.from_json(fields)
    return _as_json([*lost_rounds.as_mechanisms(kept, stretches), kept])


def _as_json(mechanisms: list[Mechanism]) -> list[Json]:
    return [dataclasses.asdict(mechanism) for mechanism in mechanisms]


def _with_correlation(fields: Json) -> Json:
    """Before format 3, all noise was independent."""
    return {"correlation": {}} | fields


def _with_looks_split(use: Json) -> Json:
    """Before format 3 it was not recorded, and the names may still show it."""
    return use if "looks_split" in use else use | {"looks_split": any(alike(use["speakers"] or ()))}
