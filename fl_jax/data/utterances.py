"""Splits of a prepared corpus as one table, and their features."""

import copy
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_jax.cores import core_count
from fl_jax.data.corpus import Split, load_corpus
from fl_jax.data_prep.storage.layout import stored_name
from fl_jax.data_prep.transcripts.text import rules_for
from fl_jax.errors import UsageError
from fl_jax.speech.features.front_end import FrontEnd
from fl_jax.speech.features.stored_features import StoredFeatures
from fl_jax.speech.tokenizer import Written

log = logging.getLogger(__name__)


class Utterances:
    """Several splits end to end. A speaker who is in more than one of them is one speaker.

    Attributes:
      speakers: The speakers' names, sorted unless `followed_by` has added some.
      speaker_index: For each utterance, its speaker's position in `speakers`.
      samples, text_lengths: For each utterance, its lengths.
      cache_room: The bytes of features that may still be kept in memory.
    """

    def __init__(self, named_splits: Mapping[str, Split]) -> None:
        self._names, splits = list(named_splits), list(named_splits.values())
        self._splits = splits
        self._starts = np.cumsum([0, *map(len, splits)])
        self.speakers = sorted({name for split in splits for name in split.speakers})
        position = {name: index for index, name in enumerate(self.speakers)}
        self.speaker_index = np.concatenate(
            [np.array([position[name] for name in s.speakers])[s.speaker_index] for s in splits]
        )
        self.samples = np.concatenate([split.samples for split in splits])
        self.text_lengths = np.concatenate([split.text_lengths for split in splits])
        self._cache: dict[FrontEnd, dict[int, np.ndarray]] = {}
        self._rows = np.arange(len(self.samples))
        self._taught: dict[int, Written] = {}  # By row, in place of the corpus's own.
        self.cache_room = 0

    @classmethod
    def open(cls, folder: str | Path, names: Iterable[str]) -> Self:
        return cls({name: load_corpus(folder, name) for name in names})

    def subset(self, chosen: np.ndarray) -> Self:
        part = copy.copy(self)
        present, part.speaker_index = np.unique(self.speaker_index[chosen], return_inverse=True)
        part.speakers = [self.speakers[index] for index in present]
        part.samples, part.text_lengths = self.samples[chosen], self.text_lengths[chosen]
        part._rows, part._cache = self._rows[chosen], {}
        return part

    def followed_by(self, other: "Utterances") -> Self:
        """With other speakers after these, so that none of these changes their number."""
        both = copy.copy(self)
        both._names, both._splits = self._names + other._names, self._splits + other._splits
        both._starts = np.cumsum([0, *map(len, both._splits)])
        both._rows, both._cache = np.append(self._rows, self._starts[-1] + other._rows), {}
        both.speakers = self.speakers + other.speakers
        both.speaker_index = np.append(self.speaker_index, len(self.speakers) + other.speaker_index)
        both.samples = np.append(self.samples, other.samples)
        both.text_lengths = np.append(self.text_lengths, other.text_lengths)
        return both

    def __len__(self) -> int:
        return len(self.samples)

    def with_transcripts(self, transcripts: Sequence[str], report: Mapping[str, Any]) -> Self:
        """With these in place of its own. `report` is the corpus's."""
        rules, taught = rules_for(report["alphabet"], report["language"]), copy.copy(self)
        each = [Written(rules(x), x, report["language"]) for x in transcripts]
        taught._taught = dict(zip(self._rows.tolist(), each, strict=True))
        taught.text_lengths = np.array([len(written.text) for written in each], int)
        return taught

    def has_transcript(self) -> np.ndarray:
        found = self.text_lengths > 0
        found[~found] = [bool(self.written(i).transcript) for i in np.flatnonzero(~found).tolist()]
        return found

    def for_scoring(self, name: str) -> Self:
        """Those that have a transcript."""
        if not (is_known := self.has_transcript()).any():
            raise UsageError(
                f"No utterance of {name} has a transcript. Prepare the corpus with a `split` "
                "column that puts transcribed speakers there."
            )
        if is_known.all():
            return self
        known = self.subset(is_known)
        log.warning(
            "Only %d of the %d utterances of %s have a transcript, from %d speakers. The rest are "
            "left out.",
            *(len(known), len(self), name, len(known.speakers)),
        )
        return known

    def text(self, index: int) -> str:
        return self.written(index).text

    def written(self, index: int) -> Written:
        if taught := self._taught.get(int(self._rows[index])):
            return taught
        split, within = self._locate(index)
        own = self._splits[split]
        return Written(own.text(within), own.transcript(within), own.language)

    def transcripts(self) -> list[str]:
        each = [x.transcript(index) for x in self._splits for index in range(len(x))]
        for row, taught in self._taught.items():
            each[row] = taught.transcript
        return [each[row] for row in self._rows]

    def id(self, index: int) -> str:
        split, within = self._locate(index)
        return self._splits[split].id(within)

    def audio(self, index: int) -> np.ndarray:
        split, within = self._locate(index)
        return self._splits[split].audio([within])[0]

    def digest(self) -> str:
        """Of each one's speaker, text and recording, as the shards have it now."""
        digest = hashlib.sha256()
        for index in range(len(self)):
            split, within = self._locate(index)
            speaker = self.speakers[self.speaker_index[index]]
            heard = int(self.samples[index]), self._splits[split].digest(within)
            digest.update(repr((speaker, self.written(index), heard)).encode())
        return digest.hexdigest()

    def facts(self) -> dict[str, dict[str, str]]:
        """What is known of each speaker."""
        found: dict[str, dict[str, str]] = {speaker: {} for speaker in self.speakers}
        for split in self._splits:
            for name, values in split.facts.items():
                for speaker, value in zip(split.speakers, values, strict=True):
                    if value is not None and speaker in found:
                        found[speaker][name] = value
        return found

    def place(self, index: int) -> str:
        """Where it lies in the corpus, such as "train/17". It is safe as a relative path."""
        split, within = self._locate(index)
        return f"{stored_name(self._names[split])}/{within}"

    def features(self, front_end: FrontEnd, indices: Iterable[int]) -> dict[int, np.ndarray]:
        """Each is computed once.

        The cache keeps what it meets first. Clients are drawn uniformly, so evicting gains nothing.
        """
        wanted, cache = dict.fromkeys(indices), self._cache.setdefault(front_end, {})
        found = {index: cache[index] for index in wanted if index in cache}
        missing = [index for index in wanted if index not in found]
        found |= self.computed(front_end, missing)
        for index in missing if front_end.cacheable else ():
            if index not in cache and found[index].nbytes <= self.cache_room:
                cache[index] = found[index]
                self.cache_room -= found[index].nbytes
        return found

    def computed(
        self, front_end: FrontEnd, indices: Sequence[int], threads: int | None = None
    ) -> dict[int, np.ndarray]:
        """Features that no cache gives or keeps, computed by default on every core."""
        with ThreadPoolExecutor(threads or core_count()) as pool:
            found = pool.map(lambda index: self._features(front_end, index), indices)
            return dict(zip(indices, found, strict=True))

    def _features(self, front_end: FrontEnd, index: int) -> np.ndarray:
        if isinstance(front_end, StoredFeatures):
            return front_end.read(self.place(index))
        return front_end(self.audio(index))

    def _locate(self, index: int) -> tuple[int, int]:
        row = int(self._rows[index])
        which = int(self._starts.searchsorted(row, side="right")) - 1
        return which, row - int(self._starts[which])
