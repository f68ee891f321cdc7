"""From what a reader found to the clips that are stored, before any audio is read."""

import collections
import dataclasses
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .records import Clip, Listing, Part, Skipped
from .speakers.people import find_people, is_placeholder, plain_name
from .split_names import is_held_out
from .transcripts.spoken import spoken
from .transcripts.text_changes import CountedRules

NO_NAME = "which is no name"
_SHARED_AUDIO = (
    "another row gives this audio other words: was a column of times or channels missed?"
)


@dataclasses.dataclass(frozen=True)
class Tidied:
    """Each clip has an id, normalised text, and a person as its speaker.

    Attributes:
      aliases: The person behind each name that is not the person's own.
      vouched: The people whom the user's map names.
      without_speakers: The splits in which utterances stand in for unknown speakers.
    """

    splits: dict[str, list[Clip]]
    skipped: list[Skipped]
    aliases: dict[str, str]
    vouched: set[str]
    without_speakers: list[str]


def tidied(listing: Listing, rules: CountedRules, speaker_map: Mapping[str, str]) -> Tidied:
    listing = _without_placeholders(listing, speaker_map)
    ids = {split: _utterance_ids(clips) for split, clips in listing.splits.items()}
    speakers = {
        split: [
            _encodable(f"{split}/{name}" if clip.speaker is None else plain_name(clip.speaker))
            for clip, name in zip(clips, ids[split], strict=True)
        ]
        for split, clips in listing.splits.items()
    }
    listed = [clip for clips in listing.splits.values() for clip in clips if not clip.fault]
    everyone = {speaker for names in speakers.values() for speaker in names if speaker}
    aliases, vouched = find_people(everyone, [*listing.same_people, *_copies(listed)], speaker_map)
    unbounded = _unbounded(listed)

    splits: dict[str, list[Clip]] = {}
    skipped, without_speakers = list(listing.skipped), set()
    for split, clips in listing.splits.items():
        for clip, name, speaker in zip(clips, ids[split], speakers[split], strict=True):
            text = "" if clip.fault else rules(clip.text, clip.file)
            is_bare = not clip.text and listing.may_lack_text and not is_held_out(split)
            if clip.fault or not (text or is_bare or any(map(str.isdigit, spoken(clip.text)))):
                skipped.append(Skipped(clip.file, clip.fault or "no words in the transcript"))
                continue
            person = aliases.get(speaker, speaker)
            if clip.speaker is None and person not in vouched:
                without_speakers.add(split)
            notes = clip.notes + (_SHARED_AUDIO,) * (id(clip) in unbounded)
            tidy = Clip(clip.file, person, text, clip.audio, name, clip.facts, notes, clip.text)
            splits.setdefault(split, []).append(tidy)
    return Tidied(splits, skipped, aliases, vouched, sorted(without_speakers))


def _without_placeholders(listing: Listing, speaker_map: Mapping[str, str]) -> Listing:
    """A training clip of nobody in particular is left out, or the others could have no ε."""
    splits, skipped = {}, list(listing.skipped)
    for split, clips in listing.splits.items():
        names = {clip.speaker for clip in clips if clip.speaker}
        nobody = {x for x in names if is_placeholder(plain_name(x))} - speaker_map.keys()
        is_left_out, kept = names != nobody and not is_held_out(split), []
        for clip in clips:
            if clip.speaker not in nobody:
                kept.append(clip)
            elif is_left_out:
                skipped.append(Skipped(clip.file, f"the speaker is {clip.speaker!r}, {NO_NAME}"))
            else:
                kept.append(dataclasses.replace(clip, speaker=None))
        splits[_encodable(split)] = kept
    return dataclasses.replace(listing, splits=splits, skipped=skipped)


def _encodable(name: str) -> str:
    """JSON can hold a lone surrogate, and so can a folder's name that is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _copies(clips: Sequence[Clip]) -> Iterator[tuple[str, str]]:
    """The speakers of one stretch of one recording, at different speeds or volumes."""
    parts = [(x.audio, x.speaker) for x in clips if isinstance(x.audio, Part) and x.speaker]
    perturbed = {part.path for part, _ in parts if (part.speed, part.gain) != (1, 1)}
    first: dict[tuple[Path, float, tuple[int, ...]], tuple[Part, str]] = {}
    for part, speaker in parts if perturbed else ():
        if part.path in perturbed:
            place = (part.path, round(part.start, 1), part.channels)
            original, name = first.setdefault(place, (part, speaker))
            if (original.speed, original.gain) != (part.speed, part.gain):
                yield name, speaker


def _unbounded(clips: Sequence[Clip]) -> set[int]:
    """The identities of clips that run to their file's end, over what other rows transcribe."""
    tracks = collections.defaultdict(list)
    for clip in clips:
        if isinstance(part := clip.audio, Part):
            tracks[part.path, part.channels].append((part, clip))
    found = set()
    for track in tracks.values():
        if len({clip.text for _, clip in track}) > 1:
            *_, second_last, last = sorted(part.start for part, _ in track)
            bound = math.inf if second_last == last else last
            found |= {id(clip) for part, clip in track if part.end is None and part.start < bound}
    return found


def _utterance_ids(clips: Sequence[Clip]) -> list[str]:
    """Distinct ones: the source's own, or else the file's name, with its folders if needed."""
    paths = {clip.file: posixpath.splitext(clip.file)[0] for clip in clips if not clip.id}
    needs_folders = len(set(map(posixpath.basename, paths.values()))) < len(paths)
    ids, seen = [], collections.Counter[str]()
    for clip in clips:
        name = clip.id
        if not name:
            name = paths[clip.file] if needs_folders else posixpath.basename(paths[clip.file])
            if isinstance(part := clip.audio, Part):
                name += f"@{part.start:.10g}" if part.start else ""
                name += "".join(f":{channel}" for channel in part.channels)
        seen[name] += 1
        ids.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return ids
