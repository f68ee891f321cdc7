"""From what a reader found to the clips that are stored, before any audio is read."""

import dataclasses

from .ids import utterance_ids
from .people import People, find_people, plain_name
from .records import Clip, Listing, Skipped
from .text_changes import CountedRules


@dataclasses.dataclass(frozen=True)
class Tidied:
    """Each clip has an id, normalised text, and a person as its speaker.

    Attributes:
      without_speakers: The splits in which utterances stand in for unknown speakers.
    """

    splits: dict[str, list[Clip]]
    skipped: list[Skipped]
    people: People
    without_speakers: list[str]


def tidied(listing: Listing, rules: CountedRules) -> Tidied:
    ids = {split: utterance_ids(clips) for split, clips in listing.splits.items()}
    speakers = {
        split: [
            f"{split}/{name}" if clip.speaker is None else plain_name(clip.speaker)
            for clip, name in zip(clips, ids[split], strict=True)
        ]
        for split, clips in listing.splits.items()
    }
    everyone = {speaker for names in speakers.values() for speaker in names if speaker}
    people = find_people(everyone, listing.same_people, listing.speaker_map)

    splits: dict[str, list[Clip]] = {}
    skipped, without_speakers = list(listing.skipped), set()
    for split, clips in listing.splits.items():
        for clip, name, speaker in zip(clips, ids[split], speakers[split], strict=True):
            if clip.fault or not (text := rules(clip.text, clip.file)):
                skipped.append(Skipped(clip.file, clip.fault or "no words in the transcript"))
                continue
            person = people[speaker]
            if clip.speaker is None and person not in people.vouched:
                without_speakers.add(split)
            tidy = Clip(clip.file, person, text, clip.audio, name, clip.facts, clip.notes)
            splits.setdefault(split, []).append(tidy)
    return Tidied(splits, skipped, people, sorted(without_speakers))
