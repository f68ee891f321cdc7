"""What is known of each speaker, from what their clips say."""

import collections
from collections.abc import Iterable

from ..records import Clip

_USUAL_NAMES = {"sex": "gender", "accents": "accent"}
_ALWAYS_OF_SPEAKERS = ("gender", "age", "accent")


def usual_name(column: str) -> str:
    """That under which a corpus keeps the fact in this column."""
    return _USUAL_NAMES.get(column, column)


class SpeakerFacts:
    """A speaker has a value if all their clips that give one agree, in any letter case.

    Attributes:
      values: By the fact's name, then by speaker.
      of_utterances: Columns that differ within most speakers, and so say nothing of them.
    """

    def __init__(self, clips: Iterable[Clip]) -> None:
        first: dict[str, dict[str, str]] = collections.defaultdict(dict)
        repeated, self._differing = collections.defaultdict(set), collections.defaultdict(set)
        spellings: dict[tuple[str, str], str] = {}
        for clip in clips:
            for column, typed in clip.facts:
                name, speaker = usual_name(column), clip.speaker or ""
                if speaker not in first[name]:
                    first[name][speaker] = spellings.setdefault((name, typed.casefold()), typed)
                    continue
                repeated[name].add(speaker)
                if first[name][speaker].casefold() != typed.casefold():
                    self._differing[name].add(speaker)
        self.of_utterances = [
            name
            for name in first
            if name not in _ALWAYS_OF_SPEAKERS
            and len(self._differing[name]) > len(repeated[name]) / 2
        ]
        self.values = {
            name: {who: x for who, x in values.items() if who not in self._differing[name]}
            for name, values in first.items()
            if name not in self.of_utterances
        }

    def report(self) -> dict[str, dict[str, int]]:
        return {
            name: {"speakers": len(values), "conflicting": len(self._differing[name])}
            for name, values in self.values.items()
        }
