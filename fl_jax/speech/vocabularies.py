"""The tokenizers that come with pretrained models."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import tokenizers

from fl_jax.data_prep.transcripts.alphabets import lower_case, without_region
from fl_jax.data_prep.transcripts.spoken import spoken
from fl_jax.data_prep.transcripts.text import APOSTROPHES, TextRules, settled, with_gershayim
from fl_jax.speech.tokenizer import TextCoder, Tokenizer, Written

# The prompt's tokens, and timestamps.
_PROMPT_MARK = re.compile(r"<\|.*\|>")


def lowering_for(pieces: Collection[str]) -> Callable[[str], str]:
    """Where the tokens have Turkish's "İ", "I" is the capital of "ı"."""
    return functools.partial(lower_case, language="tr" if "İ" in pieces else "")


def _unshouted(written: Written) -> str:
    """A transcript in capitals says nothing of case, even if it has a "3rd" or a "(laughs)"."""
    said = spoken(written.transcript)
    words = ["".join(filter(str.isalpha, word)).replace("ß", "SS") for word in said.split()]
    shouted = [all(map(str.isupper, word)) for word in words if word]
    is_shouted = 2 * sum(shouted) > len(shouted) and not any(x.istitle() for x in words if x[1:])
    return lower_case(said, without_region(written.language)) if is_shouted else said


class CtcVocabulary(Tokenizer):
    """A token writes one character or several, in whichever case the checkpoint spells.

    One that has both cases keeps them apart. Any other's text is in small letters.

    >>> vocabulary = CtcVocabulary({0: " ", 1: "A", 2: "C", 3: "CH"}, size=5, blank=4)
    >>> vocabulary.encode("cha-c b"), vocabulary.decode([3, 1, 0, 2])
    (array([3, 1, 0, 2], dtype=int32), 'cha c')

    Args:
      texts: What each token writes. The blank and marks such as <unk> are not among them.
      is_lowered: The checkpoint asks for small letters, whatever its tokens are.
    """

    def __init__(
        self, texts: Mapping[int, str], size: int, blank: int, is_lowered: bool = False
    ) -> None:
        self.size, self.blank, self._texts = size, blank, texts
        # "ß" has no capital, and stands among capitals too.
        cases = {
            x.islower()
            for x in "".join(texts.values())
            if len(x.swapcase()) == 1 and x != x.swapcase()
        }
        self.keeps_case = len(cases) == 2 and not is_lowered
        self._in_case = str if self.keeps_case else lowering_for(texts.values())
        # Of two tokens that are lowered alike, the small one comes last and so wins.
        in_order = sorted(texts, key=lambda token: texts[token].islower())
        self._ids = {self._in_case(texts[token]): token for token in in_order if texts[token]}
        self._longest = max(map(len, self._ids), default=0)
        self.letters = "".join(sorted(set("".join(self._ids)) - set(" -'")))
        self._rules = functools.cache(self._rules_for)

    def target(self, written: Written) -> str:
        return self._rules(written.language)(_unshouted(written))

    def most_tokens(self, lengths: np.ndarray, each: Iterable[Written]) -> np.ndarray:
        lacks = functools.cache(self.unwritable)
        longer = [0 if lacks(x.text[:1]) else max(len(x.text), len(x.transcript)) for x in each]
        return super().most_tokens(np.where(lengths, longer, 0), ())

    def _rules_for(self, language: str) -> TextRules:
        def can_write(character: str) -> bool:
            return not self.unwritable(character)

        return TextRules(self.letters, language, can_write, keeps_case=self.keeps_case)

    def piece(self, token: int) -> str:
        return self._texts.get(token, "")

    def unwritable(self, text: str) -> str:
        return "".join(part for part in self._parts(text) if part not in self._ids)

    def encode(self, text: str) -> np.ndarray:
        """A hyphen that it lacks becomes a space. Any other such character is left out."""
        words = (text if "-" in self._ids else text.replace("-", " ")).split()
        spelled = ([x for x in self._parts(word) if x in self._ids] for word in words)
        parts = [part for word in spelled if word for part in (" ", *word)][1:]
        return np.array([self._ids[part] for part in parts if part in self._ids], np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        """Joined first: a letter's small form and its accent depend on its neighbours."""
        return " ".join(self._in_case("".join(map(self.piece, tokens))).split())

    def _parts(self, text: str) -> list[str]:
        """At each place, the longest token that fits, or else the character."""
        parts, place = [], 0
        while place < len(text):
            choices = (text[place : place + n] for n in range(self._longest, 0, -1))
            found = next((x for x in choices if x in self._ids), None)
            parts += [found] if found else self._other_spelling(text[place])
            place += len(found or text[place])
        return parts

    def _other_spelling(self, letter: str) -> list[str]:
        """With its accent apart, in the other case, or as its capital is spelled."""
        forms = [unicodedata.normalize("NFD", letter), letter.swapcase()]
        if not any(text.islower() for text in self._texts.values()):
            forms.append(letter.upper().lower())
        forms += APOSTROPHES if letter == "'" else ""
        return list(next((x for x in forms if set(x) <= self._ids.keys()), letter))


class WordPieces(CtcVocabulary):
    """Pieces that carry the space before them, and that their own tokenizer joins."""

    def __init__(self, pieces: tokenizers.Tokenizer, size: int, blank: int) -> None:
        added = pieces.get_added_tokens_decoder()
        unwritten = {blank, *(number for number, token in added.items() if _is_mark(token))}
        texts = {
            number: text.replace("▁", " ")
            for text, number in sorted(pieces.get_vocab().items())
            if number < size and number not in unwritten
        }
        super().__init__(texts, size, blank)
        self._pieces = pieces

    def encode(self, text: str) -> np.ndarray:
        writable = self.decode(super().encode(text).tolist())
        tokens = self._pieces.encode(writable, add_special_tokens=False).ids
        return np.array([token for token in tokens if token in self._texts], np.int32)


def _is_mark(token: tokenizers.AddedToken) -> bool:
    return token.special or bool(_PROMPT_MARK.fullmatch(token.content))


class WhisperPieces(TextCoder):
    """Byte-level pieces, which can write anything, and any words that were added to them.

    Args:
      end: The token that ends a text. The pieces come before it.
      never, never_first: Tokens that decoding may not choose.
    """

    def __init__(
        self,
        pieces: tokenizers.Tokenizer,
        end: int,
        never: Collection[int] = (),
        never_first: Collection[int] = (),
    ) -> None:
        self._pieces, self._end = pieces, end
        self._never, self._never_first = frozenset(never), frozenset(never_first)
        self._added = {
            number: token.content
            for number, token in pieces.get_added_tokens_decoder().items()
            if not _is_mark(token)
        }

    def target(self, written: Written) -> str:
        return settled(self._without_suppressed, with_gershayim(_unshouted(written)))

    def most_tokens(self, lengths: np.ndarray, each: Iterable[Written]) -> np.ndarray:
        return np.array([len(x.transcript.encode()) + 2 if x.text else 0 for x in each], int)

    def _without_suppressed(self, text: str) -> str:
        pieces, letters = self._pieces.encode(f" {text}", add_special_tokens=False), [" ", *text]
        for token, (start, end) in zip(pieces.ids, pieces.offsets, strict=True):
            if token in self._never:
                letters[start:end] = " " * (end - start)
        return " ".join("".join(letters).split())

    def unwritable(self, text: str) -> str:
        return ""

    def encode(self, text: str) -> np.ndarray:
        """Whisper begins every word with a space, the first too.

        But it may not begin with a space alone, which is how that comes before most of Chinese.
        """
        words = self._pieces.encode(f" {text}", add_special_tokens=False).ids if text else []
        if not text[:1].isascii() and words[0] in self._never_first:
            words = self._pieces.encode(text, add_special_tokens=False).ids
        return np.array([*words, self._end], np.int32)

    def decode(self, tokens: Sequence[int]) -> str:
        """An added word is text already, where a piece stands for bytes."""
        written = (token for token in tokens if token < self._end or token in self._added)
        text = "".join(
            "".join(self._added[x] for x in run) if is_added else self._pieces.decode(list(run))
            for is_added, run in itertools.groupby(written, key=self._added.__contains__)
        )
        return " ".join(text.split())
