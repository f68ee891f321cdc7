"""What is known of each speaker, from what their clips say."""

import collections
from collections.abc import Iterable
from typing import Any

from ..records import Clip

_USUAL_NAMES = {"sex": "gender", "accents": "accent"}
_ALWAYS_OF_SPEAKERS = ("gender", "age", "accent")


def usual_name(column: str) -> str:
    """That under which a corpus keeps the fact in this column."""
    return _USUAL_NAMES.get(column, column)


def speaker_facts(clips: Iterable[Clip]) -> tuple[dict[str, dict[str, str]], dict[str, Any]]:
    """Each fact's value by speaker, and what the report says of them.

    A speaker has a value if all their clips that give one agree, in any letter case. A column that
    differs within most speakers says nothing of them.
    """
    first: dict[str, dict[str, str]] = collections.defaultdict(dict)
    repeated, differing = collections.defaultdict(set), collections.defaultdict(set)
    spellings: dict[tuple[str, str], str] = {}
    for clip in clips:
        for column, typed in clip.facts:
            name, speaker = usual_name(column), clip.speaker or ""
            if speaker not in first[name]:
                first[name][speaker] = spellings.setdefault((name, typed.casefold()), typed)
                continue
            repeated[name].add(speaker)
            if first[name][speaker].casefold() != typed.casefold():
                differing[name].add(speaker)
    values, counts = {}, {}
    for name, own in first.items():
        if name in _ALWAYS_OF_SPEAKERS or len(differing[name]) <= len(repeated[name]) / 2:
            values[name] = {who: x for who, x in own.items() if who not in differing[name]}
            counts[name] = {"speakers": len(values[name]), "conflicting": len(differing[name])}
    return values, {"facts": counts, "columns_of_utterances": [x for x in first if x not in values]}
