"""What the text rules did to a corpus, for its report."""

import collections
import functools
import re
import unicodedata
from typing import Any

from .alphabets import is_letter
from .text import TextRules

_EXAMPLES = 3
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])(?:[^\w\s]|_)+(?=[^\W\d_])")


class CountedRules:
    """The rules, with a count of the transcripts that each has changed, and the first examples."""

    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        self._changes: dict[str, dict[str, Any]] = {}
        self._characters: collections.Counter[str] = collections.Counter()
        self._kind = functools.cache(self._kind_of_change)

    def __call__(self, original: str, file: str) -> str:
        text, used = original, []
        for rule, after in self._rules.tidying(original):
            usual = unicodedata.normalize("NFC", text.lower()) if rule == "case" else text
            if after != usual:
                used.append("case by locale" if rule == "case" else rule)
            text = after
        words = self._rules.words(text)
        if words != text:
            self._characters.update(text)
            used += sorted(set(filter(None, map(self._kind, set(text)))))
            if " " in map(self._rules.spelling, "".join(_BETWEEN_LETTERS.findall(text))):
                used.append("punctuation between words")
        for rule in used:
            change = self._changes.setdefault(rule, {"transcripts": 0, "examples": []})
            change["transcripts"] += 1
            if len(change["examples"]) < _EXAMPLES:
                change["examples"].append({"file": file, "before": original, "after": words})
        return words

    def report(self) -> dict[str, Any]:
        dropped, transliterated = {}, {}
        for character, count in self._characters.most_common():
            if self._kind(character) == "letters transliterated":
                transliterated[character] = count
            elif not (self._rules.spelling(character).strip() or character.isspace()):
                dropped[character] = count
        return {
            "dropped_characters": dropped,
            "transliterated_characters": transliterated,
            "text_changes": self._changes,
        }

    def _kind_of_change(self, character: str) -> str | None:
        spelling = self._rules.spelling(character)
        if spelling in (character, "'", "-"):
            return None
        if is_letter(character):
            return "letters transliterated" if spelling else "letters dropped"
        return "digits dropped" if character.isnumeric() else None
