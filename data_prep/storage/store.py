"""Writes a reader's listing as a prepared folder: shards, an index per split, and the report."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..audio.encoding import Encoder, workers_for
from ..errors import CorpusError
from ..records import Clip, EncodedClip, Listing, Progress, Skipped
from ..speakers import summary
from ..speakers.facts import SpeakerFacts
from ..tidying import tidied
from ..transcripts.alphabets import choose_alphabet
from ..transcripts.text import TextRules
from ..transcripts.text_changes import CountedRules
from . import layout
from .builder import write_shards
from .index import IndexBuilder

# A reader keeps its shards open, so a million utterances should take few file descriptors.
CLIPS_PER_SHARD = 16_384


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
