"""Writes a reader's listing as a prepared folder: shards, an index per split, and the report."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..audio.encoding import Encoder, workers_for
from ..errors import CorpusError
from ..records import Clip, EncodedClip, Listing, Progress, Skipped
from ..speakers import summary
from ..speakers.facts import SpeakerFacts
from ..speakers.shared_recordings import twins_among
from ..tidying import Tidied, tidied
from ..transcripts.alphabets import choose_alphabet
from ..transcripts.text import TextRules
from ..transcripts.text_changes import CountedRules
from . import layout
from .builder import write_shards
from .index import IndexBuilder

log = logging.getLogger(__name__)

# A reader keeps its shards open, so a million utterances should take few file descriptors.
CLIPS_PER_SHARD = 16_384
# A corpus in which more of the speakers have others' recordings was listed wrongly.
_MOST_MERGED = 0.1


def write_store(
    folder: Path, kind: str, listing: Listing, progress: Progress | None
) -> dict[str, Any]:
    """Fills `folder` and returns its report. A split with no usable clip is not reported."""
    alphabet = choose_alphabet(listing.language, listing.alphabet)
    rules = CountedRules(TextRules(alphabet, listing.language))
    tidy = tidied(listing, rules)
    shards = _Shards(tidy.splits, progress or (lambda *_: None))
    shards.write(folder)
    skipped = tidy.skipped + shards.skipped
    builders = {name: builder for name, builder in shards.builders.items() if builder.clips}
    if not builders:
        example = f" ({skipped[0].file}: {skipped[0].reason})" if skipped else ""
        raise CorpusError(f"No clip is usable{example}. Check that the source is complete.")

    tidy = _with_twins_merged(tidy, builders.values())
    facts = SpeakerFacts(clip for builder in builders.values() for clip in builder.clips)
    indexes = {name: builder.build(facts.values) for name, builder in builders.items()}
    for name, index in indexes.items():
        index.save(layout.index_path(folder, name))
    hashes = {name: builder.content_hash.hexdigest() for name, builder in builders.items()}
    report = {
        "format_version": layout.FORMAT_VERSION,
        "kind": kind,
        "language": listing.language,
        "alphabet": alphabet,
        "synthetic": listing.synthetic,
        "fingerprint": hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest(),
        "splits": {name: summary.size(index) for name, index in indexes.items()},
        "seconds_per_speaker": {
            name: summary.seconds_per_speaker(index) for name, index in indexes.items()
        },
        "shared_speakers": summary.shared_speakers(indexes),
        "splits_without_speakers": [name for name in tidy.without_speakers if name in indexes],
        "looks_split": summary.looks_split(kind, indexes, tidy),
        "merged_speakers": tidy.people.aliases,
        "mapped_people": sorted(tidy.people.vouched),
        "facts": facts.report(),
        "columns_of_utterances": facts.of_utterances,
        **rules.report(),
        "audio_notes": shards.notes,
        "skipped": [dataclasses.asdict(clip) for clip in skipped],
    }
    layout.report_path(folder).write_text(json.dumps(report, indent=2) + "\n")
    return report


def _with_twins_merged(tidy: Tidied, builders: Collection[IndexBuilder]) -> Tidied:
    """Makes one person of speakers who have a recording in common."""
    speakers = [clip.speaker for each in builders for clip in each.clips]
    names, owners = np.unique(np.array(speakers, object), return_inverse=True)
    digests = np.array([digest for each in builders for digest in each.digests], np.uint64)
    twins = twins_among(digests, owners, names.tolist())
    renamed = {name: person for name, person in twins.items() if name != person}
    if not renamed or tidy.without_speakers:
        return tidy
    if len(renamed) > _MOST_MERGED * len(names):
        log.warning(
            "%d of %d speakers have another's recording, as %r has of %r. Where both train, a run "
            "has no ε. Check the listing, or join them with --speaker-map.",
            *(len(renamed), len(names), *min(renamed.items())),
        )
        return tidy
    for builder in builders:
        builder.rename(renamed)
    aliases = {name: renamed.get(x, x) for name, x in tidy.people.aliases.items()} | renamed
    people = dataclasses.replace(tidy.people, aliases=dict(sorted(aliases.items())))
    return dataclasses.replace(tidy, people=people)


class _Shards:
    """Encodes and stores the clips, and keeps what the index and the report need of them."""

    def __init__(self, splits: Mapping[str, Sequence[Clip]], progress: Progress) -> None:
        self._splits = splits
        self.builders = {name: IndexBuilder() for name in splits}
        self.skipped: list[Skipped] = []
        self.notes: dict[str, list[str]] = collections.defaultdict(list)
        done, total = itertools.count(1), sum(map(len, splits.values()))
        self._advance = lambda: progress(next(done), total)

    def write(self, folder: Path) -> None:
        if not self._splits:
            return
        listed = list(itertools.chain(*self._splits.values()))
        with tempfile.TemporaryDirectory(dir=folder) as scratch, workers_for(listed) as workers:
            encoder = Encoder(Path(scratch), workers)
            for _ in encoder.cut_shared_recordings(listed):
                self._advance()
            shards = {
                name: [
                    self._shard(clips[start : start + CLIPS_PER_SHARD], name, encoder)
                    for start in range(0, len(clips), CLIPS_PER_SHARD)
                ]
                for name, clips in self._splits.items()
            }
            write_shards(folder, shards)

    def _shard(self, clips: Sequence[Clip], split: str, encoder: Encoder) -> Iterator[EncodedClip]:
        self.builders[split].start_shard()
        with contextlib.closing(encoder.encode(clips)) as results:
            for clip, result in zip(clips, results, strict=True):
                if isinstance(result, Skipped):
                    self.skipped.append(result)
                else:
                    self.builders[split].add(result)
                    for note in result.notes:
                        self.notes[note].append(clip.file)
                    yield result
                if not encoder.is_ahead(clip):
                    self._advance()
