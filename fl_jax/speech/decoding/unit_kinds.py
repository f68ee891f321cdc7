"""What a language model's units are, to judge by which ones it has and how likely each is."""

import string
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import regex

from fl_jax.errors import UsageError
from fl_jax.speech.scores.error_rates import UNSPACED

MARK = regex.compile(r"<.+>|\[.+\]")

_BOUNDARIES = ("|", "<space>", "_", "▁")
_SYMBOL = regex.compile(r"""<(?!unk>).+>|[^\w.,;:!?'"-]""")
_ARPABET = regex.compile(
    r"(a[aehowxy]|e[hry]|i[hxy]|o[wy]|u[hw])\d?|[cdjstz]h|hh|ng|[bdfgklmnprstvwyz]|sil|spn?"
)
_IPA = regex.compile(r"[\u0250-\u02d1æðŋ]")
# Words hold a stray mark or symbol now and then, so each counts only above its share.
_MARKED, _BOUNDARY, _NEARLY_ALL = 0.01, 0.03, 0.9


class Kind(NamedTuple):
    """A way to cut a text into units.

    Attributes:
      spell: The text that a unit stands for, with a space where it marks the edge of a word.
      new: The texts that count as one <unk>, where no unit spells them.
      has_spaces: Whether the model tells where words end.
      ends_words: Whether a word's last unit includes the space.
    """

    spell: Callable[[str], str]
    new: str = "."
    has_spaces: bool = True
    ends_words: bool = False


_WORDS = Kind("{} ".format, rf"(?V1)({UNSPACED}|[\S--{UNSPACED}]+) ", ends_words=True)


def kind_of(chances: Mapping[str, float], pieces: Collection[str]) -> Kind:
    """Given each unit's probability, and what the recogniser's tokens write, in small letters.

    Raises:
      UsageError: The units are not text that this recogniser writes.
    """
    letters = set("".join(pieces))
    texts = {x: p for x, p in chances.items() if any(map(str.isalnum, x)) and not MARK.fullmatch(x)}
    kind = _marked_kind(texts, letters) or _unmarked_kind(chances, texts, pieces)
    if what := _other_than_text(texts, kind, pieces):
        examples = ", ".join(sorted(texts, key=texts.__getitem__, reverse=True)[:5])
        raise UsageError(
            f"its units ({examples:.80}) are {what}. Give a model of the words, letters or pieces "
            "that the recogniser writes."
        )
    return kind


def _marked_kind(texts: Mapping[str, float], letters: Collection[str]) -> Kind | None:
    """Pieces of SentencePiece, byte-level BPE, WordPiece, subword-nmt and the first BPE."""
    kinds = {
        "▁": Kind(lambda x: x.replace("▁", " ")),
        "ġ": Kind(lambda x: regex.sub("[Ġġ]", " ", x)),
        "##": Kind(lambda x: x[2:] if x.startswith("##") else f" {x}", r" ?\S"),
        "@@": Kind(lambda x: x[:-2] if x.endswith("@@") else f"{x} ", r"\S ?", ends_words=True),
        "</w>": Kind(lambda x: x.replace("</w>", " "), r"\S ?", ends_words=True),
    }
    for mark, kind in kinds.items():
        marked = {x for x in texts if mark in x and (x.startswith(mark) or x.endswith(mark))}
        share = max(_share(texts, marked.__contains__), len(marked) / max(len(texts), 1))
        if share > _MARKED and mark not in letters:
            return kind
    return None


def _unmarked_kind(
    chances: Mapping[str, float], texts: Mapping[str, float], pieces: Collection[str]
) -> Kind:
    """Words, or else letters, with a unit between words or without."""

    def is_letter(unit: str) -> bool:
        return bool(regex.fullmatch(r"\X", unit)) or (unit in pieces and f" {unit}" not in pieces)

    of_letters, common = _share(texts, is_letter) > _NEARLY_ALL, _BOUNDARY * sum(chances.values())
    boundaries = [x for x in _BOUNDARIES if x in chances and (of_letters or chances[x] > common)]
    if of_letters and not boundaries:
        boundaries = [x for x in chances if chances[x] > common and _SYMBOL.fullmatch(x)]
    if boundary := max(set(boundaries) - set(pieces), key=lambda x: (chances[x], x), default=None):
        return Kind(lambda x: " " if x.lower() == boundary else x)
    if of_letters:
        return Kind(str, has_spaces=False)
    return _WORDS


def _other_than_text(texts: Mapping[str, float], kind: Kind, pieces: Collection[str]) -> str | None:
    letters = set("".join(pieces))
    # A recogniser of phonemes or of digits does write them.
    others = {x for x in texts if x not in pieces}
    unwritable = {x for x in others if not letters.issuperset(kind.spell(x).strip())}

    def nearly_all(test: Callable[[str], object]) -> bool:
        return _share(texts, test) > _NEARLY_ALL

    if others and any(map(str.isalpha, letters)) and nearly_all(str.isdecimal):
        return "numbers, such as the ids of tokens"
    is_arpabet = nearly_all(_ARPABET.fullmatch) and any(len(x) > 1 for x in others)
    if is_arpabet or _share(texts, lambda x: x in unwritable and _IPA.search(x)) > 0.1:
        return "phonemes"
    if not texts or _share(texts, unwritable.__contains__) > 2 / 3:
        return "mostly in characters that the recogniser lacks"
    # No language has most of its alphabet as words, and hardly any longer ones.
    alphabet = texts.keys() & set(string.ascii_lowercase)
    if kind is _WORDS and len(alphabet) > 15 and nearly_all(lambda x: len(x) < 3):
        return "phonemes, or pieces that do not mark where words end"
    return None


def _share(chances: Mapping[str, float], test: Callable[[str], object]) -> float:
    return sum(p for x, p in chances.items() if test(x)) / (sum(chances.values()) or 1)
