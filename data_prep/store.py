"""Writes a reader's listing as a prepared folder: shards, an index per split, and the report."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import layout, summary
from .alphabets import choose_alphabet
from .builder import write_shards
from .encoding import encode_clips
from .errors import CorpusError
from .index import IndexBuilder
from .records import Clip, EncodedClip, Listing, Progress, Skipped
from .text import altered_characters

# A reader keeps its shards open, so a million utterances should take few file descriptors.
CLIPS_PER_SHARD = 16_384


def write_store(
    folder: Path, kind: str, listing: Listing, progress: Progress | None
) -> dict[str, Any]:
    """Fills `folder` and returns its report. A split with no usable clip is not reported."""
    alphabet = choose_alphabet(listing.language, listing.alphabet)
    splits = {name: clips for name, clips in listing.splits.items() if clips}
    builders = {name: IndexBuilder() for name in splits}
    skipped = list(listing.skipped)
    done, total = 0, sum(map(len, splits.values()))

    def shard(clips: Sequence[Clip], builder: IndexBuilder) -> Iterator[EncodedClip]:
        nonlocal done
        builder.start_shard()
        with contextlib.closing(encode_clips(clips, alphabet)) as results:
            for result in results:
                if isinstance(result, Skipped):
                    skipped.append(result)
                else:
                    builder.add(result)
                    yield result
                done += 1
                if progress:
                    progress(done, total)

    write_shards(
        folder,
        {
            name: [
                shard(clips[start : start + CLIPS_PER_SHARD], builders[name])
                for start in range(0, len(clips), CLIPS_PER_SHARD)
            ]
            for name, clips in splits.items()
        },
    )

    indexes = {name: index for name in splits if (index := builders[name].build()).speakers}
    if not indexes:
        example = f" ({skipped[0].file}: {skipped[0].reason})" if skipped else ""
        raise CorpusError(f"No clip is usable{example}. Check that the source is complete.")
    for name, index in indexes.items():
        index.save(layout.index_path(folder, name))

    hashes = {name: builders[name].content_hash.hexdigest() for name in indexes}
    texts = (clip.text for clips in splits.values() for clip in clips)
    dropped, transliterated = altered_characters(texts, alphabet)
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
        "dropped_characters": dropped,
        "transliterated_characters": transliterated,
        "skipped": [dataclasses.asdict(clip) for clip in skipped],
    }
    layout.report_path(folder).write_text(json.dumps(report, indent=2) + "\n")
    return report
