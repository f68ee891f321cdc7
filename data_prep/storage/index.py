"""Everything about a split but its audio, so that choosing clients reads no shard."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..records import Clip, EncodedClip
from ..speakers.shared_recordings import recording_digest

_JSON_KEYS = {"ids", "facts", "transcripts"}


@dataclass(frozen=True)
class Index:
    """Arrays with an entry per utterance follow the order of the stored records."""

    speakers: list[str]  # sorted
    speaker_index: NDArray[np.int32]
    samples: NDArray[np.int64]
    text_lengths: NDArray[np.int64]  # in characters
    texts: str  # end to end: one string loads far faster than a million
    shard_lengths: NDArray[np.int64]
    ids: list[str] | None = None
    facts: dict[str, list[str | None]] = field(default_factory=dict)  # a value for each speaker
    transcripts: list[str] | None = None  # as the source had them

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        np.savez_compressed(
            path,
            speakers=np.array(self.speakers, dtype=np.str_),
            speaker_index=self.speaker_index,
            samples=self.samples,
            text_lengths=self.text_lengths,
            texts=np.frombuffer(self.texts.encode(), np.uint8),
            shard_lengths=self.shard_lengths,
            ids=_as_json(self.ids),
            facts=_as_json(self.facts),
            transcripts=_as_json(self.transcripts),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open("rb") as file, np.load(file) as arrays:
            return cls(
                speakers=arrays["speakers"].tolist(),
                speaker_index=arrays["speaker_index"],
                samples=arrays["samples"],
                text_lengths=arrays["text_lengths"],
                texts=arrays["texts"].tobytes().decode(),
                shard_lengths=arrays["shard_lengths"],
                **{key: json.loads(arrays[key].tobytes()) for key in arrays.keys() & _JSON_KEYS},
            )


class IndexBuilder:
    """Notes the clips of one split as they are stored, and keeps none of their audio."""

    def __init__(self) -> None:
        self.clips: list[Clip] = []
        self.digests: list[int] = []
        self._samples: list[int] = []
        self._shard_lengths: list[int] = []
        self.content_hash = hashlib.sha256()

    def start_shard(self) -> None:
        self._shard_lengths.append(0)

    def add(self, encoded: EncodedClip) -> None:
        self.clips.append(encoded.clip)
        self.digests.append(recording_digest(encoded.flac, encoded.samples))
        self._samples.append(encoded.samples)
        self._shard_lengths[-1] += 1
        self.content_hash.update(encoded.digest)

    def rename(self, people: Mapping[str, str]) -> None:
        self.clips = [
            replace(x, speaker=people.get(x.speaker or "", x.speaker)) for x in self.clips
        ]
        self.content_hash.update(json.dumps(people, sort_keys=True).encode())

    def build(self, facts: Mapping[str, Mapping[str, str]]) -> Index:
        names = [clip.speaker or "" for clip in self.clips]
        speakers = sorted(set(names))
        position = {speaker: i for i, speaker in enumerate(speakers)}
        return Index(
            speakers=speakers,
            speaker_index=np.array([position[name] for name in names], np.int32),
            samples=np.array(self._samples, np.int64),
            text_lengths=np.array([len(clip.text) for clip in self.clips], np.int64),
            texts="".join(clip.text for clip in self.clips),
            shard_lengths=np.array(self._shard_lengths, np.int64),
            ids=[clip.id for clip in self.clips],
            facts={name: list(map(values.get, speakers)) for name, values in facts.items()},
            transcripts=[clip.transcript for clip in self.clips],
        )


def _as_json(content: Any) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(content).encode(), np.uint8)
