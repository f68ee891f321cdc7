"""Text to targets and back."""

import dataclasses
import io
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import sentencepiece

_MARKS = "-'"


class Written(NamedTuple):
    """An utterance's transcript as it came, and its `text` in the corpus's alphabet."""

    text: str
    transcript: str
    language: str


class TextCoder(Protocol):
    def target(self, written: Written) -> str:
        """What it is taught to write: the transcript, less only what it cannot."""

    def most_tokens(self, lengths: np.ndarray, each: Iterable[Written]) -> np.ndarray:
        """For texts of these lengths, bounds that need no encoding; 0 if there may be no target."""

    def unwritable(self, text: str) -> str:
        """The characters of `text` that it has no tokens for."""

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Tokenizer(TextCoder, Protocol):
    """One for CTC. Unless it says otherwise, it writes a corpus's texts as they are.

    Attributes:
      letters: The alphabet that it can write.
      size: The number of tokens with the blank, and so the size of the model's head.
    """

    letters: str
    size: int
    blank: int = 0

    def piece(self, token: int) -> str:
        """What one token writes, with any space before it."""

    def target(self, written: Written) -> str:
        return written.text

    def most_tokens(self, lengths: np.ndarray, each: Iterable[Written]) -> np.ndarray:
        return np.where(lengths, lengths + 2, 0)

    def unwritable(self, text: str) -> str:
        return "".join(character for character in text if character not in self._symbols)

    @property
    def _symbols(self) -> str:
        return f" {_MARKS}{self.letters}"


@dataclasses.dataclass(frozen=True)
class Characters(Tokenizer):
    """The word boundary, the hyphen, the apostrophe and a language's letters.

    >>> Characters("ab").encode("a b")
    array([1, 4, 1, 5, 1], dtype=int32)
    """

    letters: str

    @property
    def size(self) -> int:  # type: ignore[override]
        return 1 + len(self._symbols)

    def encode(self, text: str) -> np.ndarray:
        """Targets begin and end with a word boundary."""
        symbols = self._symbols
        if unknown := set(text) - set(symbols):
            raise ValueError(f"the alphabet has no {', '.join(map(repr, sorted(unknown)))}")
        return np.array([1 + symbols.index(c) for c in f" {text} ".replace("  ", " ")], np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join("".join(map(self.piece, tokens)).split())

    def piece(self, token: int) -> str:
        return self._symbols[token - 1] if token else ""


class Subwords(Tokenizer):
    """The pieces of a sentencepiece model, moved up by one: its piece 0 is not the blank."""

    def __init__(self, letters: str, model: bytes) -> None:
        self.letters, self.model = letters, model
        self._pieces = sentencepiece.SentencePieceProcessor()
        try:
            self._pieces.load_from_serialized_proto(model)
        except RuntimeError as error:
            raise ValueError("this is not a sentencepiece model") from error
        if missing := [c for c in letters if self._pieces.piece_to_id(c) == self._pieces.unk_id()]:
            raise ValueError(f"this model cannot spell the letters {''.join(missing)}")
        self.size = 1 + self._pieces.get_piece_size()

    @classmethod
    def train(cls, letters: str, sentences: Iterable[str], pieces: int) -> Self:
        """Byte-pair encoding of normalised text. Every letter gets a piece, used there or not."""
        if pieces < (least := len(letters + _MARKS) + 2):
            raise ValueError(f"{pieces} pieces cannot hold the alphabet: the least is {least}")
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([*sentences, *letters, *_MARKS]),
                model_writer=model,
                model_type="bpe",
                vocab_size=pieces,
                character_coverage=1.0,
                normalization_rule_name="identity",
                bos_id=-1,
                eos_id=-1,
                minloglevel=3,
            )
        except RuntimeError as error:
            if most := re.search(r"<= (\d+)", str(error)):
                problem = f"{pieces} pieces are too many for this text: the most is {most[1]}"
                raise ValueError(problem) from error
            raise
        return cls(letters, model.getvalue())

    def encode(self, text: str) -> np.ndarray:
        return 1 + np.array(self._pieces.encode(text), np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        known = [int(t) - 1 for t in tokens if t and t - 1 != self._pieces.unk_id()]
        return " ".join(self._pieces.decode(known).split())

    def piece(self, token: int) -> str:
        is_known = token and token - 1 != self._pieces.unk_id()
        return self._pieces.id_to_piece(token - 1).replace("▁", " ") if is_known else ""
