"""Lhotse's manifests: supervisions with their recordings, or cuts that hold both."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import CorpusError
from ..records import Clip, Part, Skipped
from .finding import AudioFinder
from .formats.columns import AUDIO_NAMES
from .formats.documents import is_json, read_records
from .formats.pipes import NotUnderstood, piped_part

_Entry = dict[str, Any]


class _Unusable(Exception):
    """A clip that only Lhotse itself could make."""


def is_lhotse(path: Path) -> bool:
    first = next(read_records(path), None) if is_json(path) else None
    keys = first.values.keys() if first else set()
    if "sources" in keys and "sampling_rate" in keys:
        raise CorpusError(f"{path} has no transcripts. Point --source at its supervisions.")
    is_supervision = keys >= {"recording_id", "start"} and AUDIO_NAMES.isdisjoint(keys)
    return is_supervision or "supervisions" in keys or keys >= {"tracks", "type"}


def clips(path: Path, find: AudioFinder) -> Iterator[Clip | Skipped]:
    recordings: dict[str, _Entry] = {}
    for place, entry, *_ in read_records(path):
        try:
            if "recording_id" in entry:
                recordings = recordings or _recordings_beside(path)
                yield _clip(entry, recordings.get(entry["recording_id"]), 0, find)
            elif "recording" not in entry:
                yield Skipped(entry["id"], "a cut that is mixed, padded or without its recording")
            else:
                for supervision in entry["supervisions"]:
                    on_cuts_channel = {"channel": entry["channel"]} | supervision
                    yield _clip(on_cuts_channel, entry["recording"], float(entry["start"]), find)
        except CorpusError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"there is no {error}" if isinstance(error, KeyError) else str(error)
            raise CorpusError(
                f"{path}, {place}, or its recording: {cause}. Let Lhotse write it again."
            ) from error


def _recordings_beside(supervisions: Path) -> dict[str, _Entry]:
    stem = re.sub(r"\.jsonl?(\.gz)?$", "", supervisions.name).replace("supervisions", "recordings")
    endings = (".jsonl.gz", ".jsonl", ".json.gz", ".json")
    names = (name + ending for name in (stem, "recordings") for ending in endings)
    paths = (supervisions.with_name(name) for name in names)
    if not (path := next((x for x in paths if x.exists() and x != supervisions), None)):
        raise CorpusError(f"{supervisions} needs {stem}.jsonl.gz beside it. Put it there.")
    return {record.values["id"]: record.values for record in read_records(path)}


def _clip(
    supervision: _Entry, recording: _Entry | None, offset: float, find: AudioFinder
) -> Clip | Skipped:
    name = supervision["id"]
    if recording is None:
        return Skipped(name, f"{supervision['recording_id']} is not among the recordings")
    channel = supervision.get("channel", 0)
    wanted = list(map(int, channel if isinstance(channel, list) else [channel]))
    try:
        file, part, has_all = _source(recording, wanted, find)
    except _Unusable as reason:
        return Skipped(name, str(reason))
    start, duration = offset + float(supervision["start"]), float(supervision["duration"])
    if start or duration != float(recording["duration"]):
        file, part = f"{file} ({name})", part.between(start, start + duration)
    known = {key: supervision.get(key) for key in ("gender", "language")}
    known |= supervision.get("custom") or {}
    facts = tuple((key.lower(), x) for key, x in known.items() if x and isinstance(x, str))
    notes = () if has_all else ("its channels lie in several files, and the first was taken",)
    speaker, text = supervision.get("speaker"), supervision.get("text") or ""
    if not all(isinstance(x, str) for x in (name, speaker or "", text)):
        raise TypeError("id, speaker and text must be strings")
    return Clip(file, speaker, text, part, name, facts, notes)


def _source(recording: _Entry, wanted: list[int], find: AudioFinder) -> tuple[str, Part, bool]:
    """The file of the first channel that is wanted, and whether it has the others too."""
    for source in recording["sources"]:
        if wanted[0] in (held := list(map(int, source["channels"]))):
            break
    else:
        raise _Unusable(f"its recording has no channel {wanted[0]}")
    file = source["source"]
    if source["type"] == "file":
        part = Part(find(file))
    elif source["type"] == "command":
        try:
            file, part = piped_part(file, find)
        except NotUnderstood as word:
            raise _Unusable(f"fl-jax runs no command, and cannot read {str(word)!r}") from word
    else:
        raise _Unusable(f"its audio is not in a file, but of type {source['type']}")
    channels = tuple(held.index(channel) for channel in wanted if channel in held)
    if len(channels) < len(held):
        part = dataclasses.replace(part, channels=channels)
    for transform in recording.get("transforms") or ():
        match transform["name"]:
            case "Speed":
                part = part.perturbed(speed=float(transform["kwargs"]["factor"]))
            case "Volume":
                part = part.perturbed(gain=float(transform["kwargs"]["factor"]))
            case name if name != "Resample":
                raise _Unusable(f"its recording has the transform {name}")
    return file, part, len(channels) == len(wanted)
