"""Everything about a split but its audio, so that choosing clients reads no shard."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .records import EncodedClip


@dataclass(frozen=True)
class Index:
    """Arrays with an entry per utterance follow the order of the stored records."""

    speakers: list[str]  # sorted
    speaker_index: NDArray[np.int32]
    samples: NDArray[np.int64]
    text_lengths: NDArray[np.int64]  # in characters
    texts: str  # end to end: one string loads far faster than a million
    shard_lengths: NDArray[np.int64]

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
            )


class IndexBuilder:
    """Notes the clips of one split as they are stored, and keeps none of their audio."""

    def __init__(self) -> None:
        self._speakers: list[str] = []
        self._texts: list[str] = []
        self._samples: list[int] = []
        self._shard_lengths: list[int] = []
        self.content_hash = hashlib.sha256()

    def start_shard(self) -> None:
        self._shard_lengths.append(0)

    def add(self, clip: EncodedClip) -> None:
        self._speakers.append(clip.speaker)
        self._texts.append(clip.text)
        self._samples.append(clip.samples)
        self._shard_lengths[-1] += 1
        self.content_hash.update(clip.digest)

    def build(self) -> Index:
        speakers = sorted(set(self._speakers))
        position = {speaker: i for i, speaker in enumerate(speakers)}
        return Index(
            speakers=speakers,
            speaker_index=np.array([position[speaker] for speaker in self._speakers], np.int32),
            samples=np.array(self._samples, np.int64),
            text_lengths=np.array([len(text) for text in self._texts], np.int64),
            texts="".join(self._texts),
            shard_lengths=np.array(self._shard_lengths, np.int64),
        )
