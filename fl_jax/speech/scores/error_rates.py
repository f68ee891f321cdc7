"""Word and character error rates."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import regex

# A character of a script that has no spaces between words. Each counts as a word.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}ー]"
_ADDED_SPACE = regex.compile(rf"(?<={UNSPACED}) | (?={UNSPACED})")


@dataclasses.dataclass(frozen=True)
class Errors:
    """Edits, and the length of the references, summed over utterances.

    The three kinds of edit are those of the words.
    """

    utterances: int
    words: int
    word_errors: int
    characters: int
    character_errors: int
    substitutions: int
    deletions: int
    insertions: int

    @classmethod
    def count(cls, references: Sequence[str], hypotheses: Sequence[str]) -> Self:
        import jiwer  # Here, since text is normalised in places that score nothing.

        words = jiwer.process_words(list(references), list(hypotheses))
        letters = jiwer.process_characters(_as_written(references), _as_written(hypotheses))
        return cls(
            utterances=len(references),
            words=words.hits + words.substitutions + words.deletions,
            word_errors=words.substitutions + words.deletions + words.insertions,
            characters=letters.hits + letters.substitutions + letters.deletions,
            character_errors=letters.substitutions + letters.deletions + letters.insertions,
            substitutions=words.substitutions,
            deletions=words.deletions,
            insertions=words.insertions,
        )

    @property
    def wer(self) -> float:
        """In percent, of all words: a long utterance counts for more than a short one."""
        return 100 * self.word_errors / max(self.words, 1)

    @property
    def cer(self) -> float:
        return 100 * self.character_errors / max(self.characters, 1)

    def summary(self) -> dict[str, float]:
        return {"wer": self.wer, "cer": self.cer, **dataclasses.asdict(self)}


def _as_written(texts: Sequence[str]) -> list[str]:
    return [_ADDED_SPACE.sub("", text) for text in texts]
