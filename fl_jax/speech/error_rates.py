"""Word and character error rates."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jiwer


@dataclasses.dataclass(frozen=True)
class Errors:
    """Edits, and the length of the references, summed over utterances."""

    utterances: int
    words: int
    word_errors: int
    characters: int
    character_errors: int

    @classmethod
    def count(cls, references: Sequence[str], hypotheses: Sequence[str]) -> Self:
        counts = []
        for align in (jiwer.process_words, jiwer.process_characters):
            found = align(list(references), list(hypotheses))
            missed = found.substitutions + found.deletions
            counts += [found.hits + missed, missed + found.insertions]
        return cls(len(references), *counts)

    @property
    def wer(self) -> float:
        """In percent, of all words: a long utterance counts for more than a short one."""
        return 100 * self.word_errors / max(self.words, 1)

    @property
    def cer(self) -> float:
        return 100 * self.character_errors / max(self.characters, 1)

    def summary(self) -> dict[str, float]:
        return {"wer": self.wer, "cer": self.cer, **dataclasses.asdict(self)}
