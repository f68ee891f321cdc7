"""Writes a reader's listing as a prepared folder: shards, an index per split, and the report."""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..audio.encoding import Result, encoder
from ..audio.stored import SAMPLE_RATE
from ..errors import CorpusError
from ..records import Clip, EncodedClip, Listing, Progress, Skipped
from ..speakers.facts import speaker_facts
from ..speakers.people import twins_among
from ..speakers.split_people import signs_of_split_people
from ..split_names import is_held_out
from ..tidying import tidied
from ..transcripts.alphabets import choose_alphabet
from ..transcripts.text import TextRules
from ..transcripts.text_changes import CountedRules
from . import layout
from .builder import write_shards
from .layout import Index

log = logging.getLogger(__name__)

# A reader keeps its shards open, so a million utterances should take few file descriptors.
CLIPS_PER_SHARD = 16_384
# A corpus in which more of the speakers have others' recordings was listed wrongly.
_MOST_MERGED = 0.1
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}


def write_store(
    folder: Path,
    kind: str,
    listing: Listing,
    progress: Progress | None,
    alphabet: str | None = None,
    speaker_map: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Fills `folder` and returns its report. A split with no usable clip is not reported."""
    alphabet = choose_alphabet(listing.language, alphabet)
    rules = CountedRules(TextRules(alphabet, listing.language))
    tidy = tidied(listing, rules, speaker_map or {})
    results = _write_audio(folder, tidy.splits, progress or (lambda *_: None))
    skipped, notes = list(tidy.skipped), collections.defaultdict(list)
    stored: dict[str, list[EncodedClip]] = {}
    for name, own in results.items():
        for result in own:
            if isinstance(result, Skipped):
                skipped.append(result)
                continue
            stored.setdefault(name, []).append(result)
            for note in result.notes:
                notes[note].append(result.clip.file)
    if not stored:
        example = f" ({skipped[0].file}: {skipped[0].reason})" if skipped else ""
        raise CorpusError(f"No clip is usable{example}. Check that the source is complete.")

    twins = {} if tidy.without_speakers else _twins(list(itertools.chain(*stored.values())))
    aliases = {name: twins.get(person, person) for name, person in tidy.aliases.items()} | twins
    clips = {name: [_renamed(x.clip, twins) for x in own] for name, own in stored.items()}
    facts, of_facts = speaker_facts(itertools.chain(*clips.values()))
    indexes = {name: _index(clips[name], results[name], facts) for name in stored}
    for name, index in indexes.items():
        index.save(layout.index_path(folder, name))
    report = {
        "format_version": layout.FORMAT_VERSION,
        "kind": kind,
        "language": listing.language,
        "alphabet": alphabet,
        "synthetic": kind == "synthetic",
        "fingerprint": _fingerprint(stored, twins),
        "splits": {name: _size(index) for name, index in indexes.items()},
        "seconds_per_speaker": {name: _spread(index) for name, index in indexes.items()},
        "shared_speakers": _shared_speakers(indexes),
        "splits_without_speakers": [name for name in tidy.without_speakers if name in indexes],
        "without_transcript": sum(not x.transcript for own in clips.values() for x in own),
        "merged_speakers": dict(sorted(aliases.items())),
        "mapped_people": sorted(tidy.vouched),
        **of_facts,
        **rules.report(),
        "audio_notes": notes,
        "skipped": [dataclasses.asdict(clip) for clip in skipped],
    }
    report["looks_split"] = _looks_split(report, clips)
    layout.report_path(folder).write_text(json.dumps(report, indent=2) + "\n")
    return report


def _write_audio(
    folder: Path, splits: Mapping[str, Sequence[Clip]], progress: Progress
) -> dict[str, list[Result]]:
    """Writes the shards, and returns what became of each clip, without its audio."""
    results: dict[str, list[Result]] = {name: [] for name in splits}

    def shard(split: str, first: int) -> Iterator[EncodedClip]:
        for result in encode(splits[split][first : first + CLIPS_PER_SHARD]):
            if isinstance(result, EncodedClip):
                yield result
                result = dataclasses.replace(result, flac=b"")
            results[split].append(result)

    if splits:
        with encoder(list(itertools.chain(*splits.values())), folder, progress) as encode:
            firsts = {name: range(0, len(own), CLIPS_PER_SHARD) for name, own in splits.items()}
            write_shards(folder, {name: [shard(name, x) for x in firsts[name]] for name in splits})
    return results


def _twins(stored: Sequence[EncodedClip]) -> dict[str, str]:
    """New names that make one person of speakers who have a recording in common."""
    speakers = np.array([x.clip.speaker for x in stored], object)
    names, owners = np.unique(speakers, return_inverse=True)
    twins = twins_among(np.array([x.recording for x in stored], np.uint64), owners, names.tolist())
    renamed = {name: person for name, person in twins.items() if name != person}
    if len(renamed) <= _MOST_MERGED * len(names):
        return renamed
    log.warning(
        "%d of %d speakers have another's recording, as %r has of %r. Where both train, a run "
        "has no ε. Check the listing, or join them with --speaker-map.",
        *(len(renamed), len(names), *min(renamed.items())),
    )
    return {}


def _renamed(clip: Clip, people: Mapping[str, str]) -> Clip:
    person = people.get(clip.speaker or "")
    return clip if person is None else dataclasses.replace(clip, speaker=person)


def _index(
    clips: Sequence[Clip], results: Sequence[Result], facts: Mapping[str, Mapping[str, str]]
) -> Index:
    """`results` are those of the stored `clips`, and of the skipped ones between them."""
    names = [clip.speaker or "" for clip in clips]
    speakers, owners = np.unique(np.array(names, object), return_inverse=True)
    is_stored = np.array([isinstance(x, EncodedClip) for x in results], np.int64)
    return Index(
        speakers=speakers.tolist(),
        speaker_index=owners.astype(np.int32),
        samples=np.array([x.samples for x in results if isinstance(x, EncodedClip)], np.int64),
        text_lengths=np.array([len(clip.text) for clip in clips], np.int64),
        texts="".join(clip.text for clip in clips),
        shard_lengths=np.add.reduceat(is_stored, range(0, len(results), CLIPS_PER_SHARD)),
        ids=[clip.id for clip in clips],
        facts={name: list(map(values.get, speakers)) for name, values in facts.items()},
        transcripts=[clip.transcript for clip in clips],
    )


def _fingerprint(stored: Mapping[str, Sequence[EncodedClip]], twins: Mapping[str, str]) -> str:
    renaming = json.dumps(twins, sort_keys=True).encode() if twins else b""
    hashes = {
        name: hashlib.sha256(b"".join(x.digest for x in own) + renaming).hexdigest()
        for name, own in stored.items()
    }
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def _size(index: Index) -> dict[str, float]:
    hours = int(index.samples.sum()) / SAMPLE_RATE / 3600
    return {"utterances": len(index.samples), "speakers": len(index.speakers), "hours": hours}


def _spread(index: Index) -> dict[str, float]:
    """Of the speakers' seconds."""
    seconds = np.bincount(index.speaker_index, weights=index.samples) / SAMPLE_RATE
    return {name: float(np.percentile(seconds, rank)) for name, rank in _PERCENTILES.items()}


def _shared_speakers(indexes: Mapping[str, Index]) -> list[dict[str, Any]]:
    """The speakers that each training split has in common with each held-out one."""
    held_out = [name for name in indexes if is_held_out(name)]
    training = [name for name in indexes if name not in held_out]
    return [
        {"splits": [first, second], "speakers": sorted(common)}
        for first, second in itertools.product(training, held_out)
        if (common := set(indexes[first].speakers).intersection(indexes[second].speakers))
    ]


def _looks_split(report: Mapping[str, Any], clips: Mapping[str, Sequence[Clip]]) -> list[str]:
    """Over the splits that a run would train on."""
    named = [x for x in clips if not (x in report["splits_without_speakers"] or is_held_out(x))]
    own = [clip for name in named for clip in clips[name]]
    utterances = collections.Counter(sorted(clip.speaker or "" for clip in own))
    return signs_of_split_people(report, utterances, {clip.id for clip in own})
