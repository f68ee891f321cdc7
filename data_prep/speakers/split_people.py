"""Signs that one person has several speaker names, so that ε would cover only part of them."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .people import is_placeholder, loosely, original_of

# Their publishers give each contributor one name.
_TRUSTED_KINDS = ("synthetic", "speech_commands", "librispeech", "common_voice")
_CLIENT_ID = re.compile(r"[0-9a-f]{128}")
_NEARLY_ALL = 0.9
_SEPARATORS = "-_./ ("
# 1272-128104, ann_session2, ann_a, ann (2), ses1_ann
_LAST_PART = re.compile(r"[-_./ (]+(?:[^\W\d_]*\d+[a-z]?|[a-z])\)?$", re.IGNORECASE)
_FIRST_PART = re.compile(r"^(?:ses|sess|session|day|take|visit|rec)[-_]?\d+[-_./ ]", re.IGNORECASE)
_NOBODYS_NAME = re.compile(
    r"(?:.*[-_ ])?(?:[a-z]|speaker|spk|spkr|user|client|person|id|male|female|train|dev|test|eval"
    r"|valid|validation)",
    re.IGNORECASE,
)


def signs_of_split_people(
    report: Mapping[str, Any], utterances: dict[str, int], ids: Iterable[str]
) -> list[str]:
    """Each sign in words. A corpus can be split and show none.

    Args:
      report: The corpus's, for its kind and for what a map has said.
      utterances: How many each speaker has.
      ids: Those of the utterances.
    """
    vouched = set(report["mapped_people"])
    unvouched = [speaker for speaker in utterances if speaker not in vouched]
    if report["kind"] in _TRUSTED_KINDS or not unvouched or len(utterances) < 2:
        return []
    signs, named_as_utterances = [], utterances.keys() & ids
    alone = sum(utterances[name] == 1 or name in named_as_utterances for name in unvouched)
    if alone >= max(_NEARLY_ALL * len(unvouched), 2):
        signs.append("nearly every utterance has a speaker of its own")
    # A map may have renamed some of a person's chapters, and missed the others.
    mapped = [
        name
        for name, person in report["merged_speakers"].items()
        if person in vouched and not original_of(name, set())
    ]
    known, examples = vouched.union(mapped), dict[str, list[str]]()
    for how, names in alike([*utterances, *mapped]):
        if not known.issuperset(names):
            examples.setdefault(how, names)
    return signs + [f"{names[0]!r} and {names[1]!r} {how}" for how, names in examples.items()]


def proofs_of_split_people(
    report: Mapping[str, Any], speakers: Sequence[str], twins: Mapping[str, str]
) -> list[str]:
    """Signs that leave no doubt, in any kind of corpus. `twins` have recordings in common."""
    vouched, by_person = set(report["mapped_people"]), collections.defaultdict(list)
    for name in filter(twins.__contains__, speakers):
        by_person[twins[name]].append(name)
    shared = [names for names in by_person.values() if len(names) > 1]
    nobody = [name for name in speakers if is_placeholder(name) and name not in vouched]
    return [
        *(f"{names[0]!r} and {names[1]!r} have the same recordings" for names in shared[:3]),
        *(f"{name!r} is no name, and may stand for anybody" for name in nobody[:3]),
    ]


def are_browsers(report: Mapping[str, Any], speakers: Iterable[str]) -> bool:
    """Whether any is a client_id of Common Voice, of which one who does not log in has several."""
    unvouched = set(speakers).difference(report["mapped_people"])
    return any(report["kind"] == "common_voice" or _CLIENT_ID.fullmatch(x) for x in unvouched)


def alike(speakers: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Names that may be one person's, and why."""
    everyone = set(speakers)
    spellings, stems = collections.defaultdict(list), collections.defaultdict(list)
    for speaker in speakers:
        if original := original_of(speaker, everyone) or _name_within(speaker, everyone):
            yield "look like a copy and its original", [speaker, original]
        spellings[loosely(speaker)].append(speaker)
        stems[stem(speaker)].append(speaker)
    yield from (("look like two spellings of a name", x) for x in spellings.values() if len(x) > 1)
    # With one stem for all, it is the corpus's name, and the number is the person.
    if len(stems) > 1:
        for common, names in stems.items():
            if len(names) > 1 and not _NOBODYS_NAME.fullmatch(common):
                yield "look like one person's chapters or sessions", names


def stem(speaker: str) -> str:
    """Without what may number a person's copies, chapters or sessions.

    >>> [stem(name) for name in ("sp0.9-ann", "19-198-0001", "ses2_ann", "ann_2024-05-01")]
    ['ann', '19', 'ann', 'ann']
    """
    name = _FIRST_PART.sub("", original_of(speaker, set()) or speaker) or speaker
    # In spk_7_2, the first number is the person.
    while (shorter := _LAST_PART.sub("", name)) not in ("", name):
        if _NOBODYS_NAME.fullmatch(shorter) and name != speaker:
            break
        name = shorter
    return name


def _name_within(speaker: str, everyone: set[str]) -> str | None:
    """Another speaker's whole name, at the start or the end of this one."""
    cuts = [i for i, character in enumerate(speaker) if character in _SEPARATORS]
    ends = (end for i in cuts for end in (speaker[:i], speaker[i + 1 :]))
    return next((end for end in ends if end in everyone), None)
