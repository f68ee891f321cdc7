"""Signs that one person has several speaker names, so that ε would cover only part of them."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

from .people import original_of

# Their publishers give each contributor one name.
_TRUSTED_KINDS = ("synthetic", "speech_commands", "librispeech", "common_voice")
_NEARLY_ALL = 0.9
# 1272-128104, ann_session2
_NUMBERED = re.compile(r"(.+)[-_./ ][^\W\d_]*\d+[a-z]?", re.IGNORECASE)
_NOBODYS_NAME = re.compile(
    r"(?:.*[-_ ])?(?:[a-z]|speaker|spk|spkr|user|client|person|id|male|female|train|dev|test|eval"
    r"|valid|validation)",
    re.IGNORECASE,
)


def signs_of_split_people(
    kind: str, utterances: dict[str, int], ids: Iterable[str], vouched: Iterable[str]
) -> list[str]:
    """Each sign in words. A corpus can be split and show none.

    Args:
      utterances: How many each speaker has.
      ids: Those of the utterances.
      vouched: Speakers who are known to be whole people.
    """
    known = set(vouched)
    doubted = [speaker for speaker in utterances if speaker not in known]
    if kind in _TRUSTED_KINDS or not doubted or len(utterances) < 2:
        return []
    signs, named_as_utterances = [], utterances.keys() & ids
    alone = sum(utterances[name] == 1 or name in named_as_utterances for name in doubted)
    if alone >= max(_NEARLY_ALL * len(doubted), 2):
        signs.append("nearly every utterance has a speaker of its own")
    examples: dict[str, list[str]] = {}
    for how, names in _alike(list(utterances)):
        if not known.issuperset(names):
            examples.setdefault(how, names)
    return signs + [f"{names[0]!r} and {names[1]!r} {how}" for how, names in examples.items()]


def _alike(speakers: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    everyone = set(speakers)
    spellings, stems = collections.defaultdict(list), collections.defaultdict(list)
    for speaker in speakers:
        if original := original_of(speaker, everyone):
            yield "look like a copy and its original", [speaker, original]
        spellings[re.sub(r"\.0$|[\s_-](?!\d)", "", speaker.casefold())].append(speaker)
        numbered = _NUMBERED.fullmatch(speaker)
        stems[numbered[1] if numbered else speaker].append(speaker)
    yield from (("look like two spellings of a name", x) for x in spellings.values() if len(x) > 1)
    # With one stem for all, it is the corpus's name, and the number is the person.
    if len(stems) > 1:
        for stem, names in stems.items():
            if len(names) > 1 and not _NOBODYS_NAME.fullmatch(stem):
                yield "look like one person's chapters or sessions", names
