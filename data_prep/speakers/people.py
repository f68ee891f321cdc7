"""One person, one client: joins the speaker names that belong to one person."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ..audio.stored import SILENCE
from ..errors import CorpusError
from ..readers.formats.tables import read_table

log = logging.getLogger(__name__)

# As Kaldi's and Lhotse's scripts name a copy at another speed. Nobody else is called so.
_SPEED_COPY = re.compile(r"^(sp|tp|vp)\d\.\d+[-_]|[-_](sp|tp|vp)\d\.\d+$", re.IGNORECASE)
# These name a copy only where the original is there too.
_OTHER_COPY = re.compile(
    r"^(rev(erb)?\d*|noise\d*|music|babble|aug\d*)[-_]|[-_](rev(erb)?\d*|rvb|noise|music|babble)$",
    re.IGNORECASE,
)
# What programs and forms write where they have no name. Nan, Nat and Na are people's names.
_PLACEHOLDER = re.compile(
    r"nan|NaN|NAN|NaT|NA|na|-1(\.0)?|\\N|[-?_.*]+"
    r"|(?i:<na>|[<(\[]?(none|null|nil|#?n/a|n\.a\.?|undefined|missing|unk|anon|no[-_ ]?speaker"
    r"|(speaker[-_ ]?)?(unknown|anonymous|unidentified|unspecified)([-_ ]?speaker)?)[>)\]]?)"
)


def plain_name(speaker: str) -> str:
    """Without differences that nobody can see, which would make one person two clients."""
    if speaker.isascii():
        return " ".join(speaker.split())
    visible = "".join(x for x in speaker if x not in "\ufeff\u200b\u200e\u200f\u2060\xad")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def is_placeholder(speaker: str) -> bool:
    """Anybody may be behind such a name.

    >>> [is_placeholder(name) for name in ("None", "nan", "<unk>", "Unknown speaker", "Nan", "No")]
    [True, True, True, True, False, False]
    """
    return bool(_PLACEHOLDER.fullmatch(speaker))


def read_speaker_map(path: Path) -> dict[str, str]:
    people: dict[str, str] = {}
    for row in read_table(path, {"speaker": ("speaker",), "person": ("person",)}):
        speaker, person = (plain_name(row.values[name]) for name in ("speaker", "person"))
        place = f"{path}, {row.place}"
        if row.fault or not (speaker and person):
            cause = row.fault or "a cell is empty"
            raise CorpusError(f"{place}: {cause}. Give a speaker and a person.")
        if is_placeholder(person):
            cause = f"{person!r} is a placeholder, and anybody may be behind it"
            raise CorpusError(f"{place}: {cause}. Name the person, or leave their clips out.")
        if people.setdefault(speaker, person) != person:
            raise CorpusError(f"{place}: {speaker} is already {people[speaker]}. Keep one.")
    _check_persons(path, people)
    if not people:
        raise CorpusError(f"{path} lists nobody. Add a row for each speaker.")
    return people


def _check_persons(path: Path, people: Mapping[str, str]) -> None:
    """A slip here would make one person two, and the map vouches for it."""
    spellings: dict[str, str] = {}
    for person in dict.fromkeys(people.values()):
        if (other := spellings.setdefault(loosely(person), person)) != person:
            raise CorpusError(f"{path} has both {other!r} and {person!r}. Spell a person one way.")
        if people.get(person, person) != person:
            raise CorpusError(
                f"In {path}, {person!r} is a person, and also a speaker who is {people[person]!r}. "
                "Give people names of their own."
            )


def loosely(name: str) -> str:
    """Equal for what may be two spellings of one name. 1-12 and 11-2 are not."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"\.0$|[\s_.,;-](?!\d)", "", folded)


def original_of(speaker: str, speakers: set[str]) -> str | None:
    """The speaker of whom this one is a perturbed copy, by its name."""
    if _SPEED_COPY.search(speaker):
        return _SPEED_COPY.sub("", speaker, count=1)
    original = _OTHER_COPY.sub("", speaker, count=1)
    is_copy = original != speaker and (original in speakers or _SPEED_COPY.search(original))
    return original if is_copy else None


def find_people(
    speakers: set[str], same_people: Iterable[tuple[str, str]], speaker_map: Mapping[str, str]
) -> tuple[dict[str, str], set[str]]:
    """The person behind each name that is not the person's own, and those whom the map names."""
    pairs = [(plain_name(one), plain_name(other)) for one, other in same_people]
    for speaker in speakers:
        while original := original_of(speaker, speakers):
            pairs.append((speaker, original))
            speaker = original
    linked = {name: {name} for name in speakers.union(*pairs)}
    for one, other in pairs:
        if linked[one] is not linked[other]:
            fewer, more = sorted((linked[one], linked[other]), key=len)
            more |= fewer
            linked |= dict.fromkeys(fewer, more)

    aliases: dict[str, str] = {}
    vouched, unseen = set[str](), set(speakers)
    while unseen:
        names = linked[unseen.pop()]
        unseen -= names
        mapped = {speaker_map[name] for name in names if name in speaker_map}
        if len(mapped) > 1:
            raise CorpusError(
                f"{', '.join(sorted(names))} are copies of one speaker, and --speaker-map makes "
                f"them {' and '.join(sorted(mapped))}. Give them one person."
            )
        person = min(mapped or names, key=lambda name: (len(name), name))
        aliases |= {name: person for name in names if name != person}
        vouched |= mapped
    _check_map(speaker_map, set(linked))
    return dict(sorted(aliases.items())), vouched


def _check_map(speaker_map: Mapping[str, str], speakers: set[str]) -> None:
    unknown = [name for name in speaker_map if name not in speakers]
    if unknown and len(unknown) == len(speaker_map):
        raise CorpusError(
            f"--speaker-map names no speaker of this corpus. It has {unknown[0]!r}, where the "
            f"corpus has names such as {min(speakers, default='')!r}."
        )
    if unknown:
        log.warning(
            f"{len(unknown):,} speakers of --speaker-map are not in the corpus, such as "
            f"{unknown[0]!r}. Check their spelling."
        )


def sharing(digests: np.ndarray, owners: np.ndarray) -> set[tuple[int, ...]]:
    """Each set of several owners who have one recording.

    >>> sharing(np.array([7, 7, 8, 8, SILENCE, SILENCE]), np.array([2, 1, 3, 3, 4, 5]))
    {(1, 2)}
    """
    order = np.lexsort((owners, digests))
    digests, owners = digests[order], owners[order]
    is_new = np.append(True, (digests[1:] != digests[:-1]) | (owners[1:] != owners[:-1]))
    kept = is_new[: len(digests)] & (digests != SILENCE)
    _, firsts, counts = np.unique(digests[kept], return_index=True, return_counts=True)
    names, shared = owners[kept].tolist(), np.c_[firsts, firsts + counts][counts > 1]
    return {tuple(names[first:stop]) for first, stop in shared.tolist()}


def twins_among(digests: np.ndarray, owners: np.ndarray, speakers: list[str]) -> dict[str, str]:
    """For each speaker who is linked to others by a recording in common, one name for them all."""
    pairs = [(speakers[x[0]], speakers[other]) for x in sharing(digests, owners) for other in x[1:]]
    people, _ = find_people({name for pair in pairs for name in pair}, pairs, {})
    return people | {person: person for person in people.values()}
