"""LibriSpeech (Vassil Panayotov and others), and corpora in its layout.

A clip is `SPLIT/SPEAKER/CHAPTER/ID.flac`, and a `*.trans.txt` beside it has its transcript.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import CorpusError
from ..records import Clip, Listing, Part, Skipped
from .finding import by_name, choose_splits, find_folders
from .formats.lines import read_mapping

_TRANSCRIPTS = "[!.]*.trans.txt"
# The first two columns of SPEAKERS.TXT. Comments start with a semicolon.
_ID_AND_SEX = re.compile(r'^[ "]*(\w+)[ "]*[|,;\t][ "]*([MF])\b', re.MULTILINE | re.IGNORECASE)


def read(*, source: Path, splits: Sequence[str] | None = None) -> Listing:
    folders = split_folders(source)
    if not folders:
        raise CorpusError(
            "Found no SPLIT/SPEAKER/CHAPTER/*.trans.txt in the source. Point --source at the "
            "LibriSpeech folder, at an archive such as dev-clean.tar.gz, or at a folder of those."
        )
    clips: dict[str, list[Clip | Skipped]] = {}
    for split in choose_splits(folders, splits):
        clips[split], genders = [], _genders(folders[split].resolve().parent)
        for chapter in sorted(folders[split].glob("[!.]*/[!.]*/")):
            speaker = chapter.parent.name
            tables = map(read_mapping, sorted(chapter.glob(_TRANSCRIPTS)))
            texts = {f"{name}.flac": text for table in tables for name, (_, text) in table.items()}
            facts = (("gender", genders[speaker]),) if speaker in genders else ()
            for name in sorted(texts.keys() | {path.name for path in chapter.glob("[!.]*.flac")}):
                file = f"{split}/{speaker}/{chapter.name}/{name}"
                if name in texts:
                    part, own_name = Part(chapter / name), name.removesuffix(".flac")
                    clips[split].append(Clip(file, speaker, texts[name], part, own_name, facts))
                else:
                    clips[split].append(Skipped(file, "no transcript"))
    return Listing.of(clips, "en")


def split_folders(source: Path) -> dict[str, Path]:
    return by_name(find_folders(source, f"*/*/{_TRANSCRIPTS}"))


def _genders(root: Path) -> dict[str, str]:
    tables = (path for path in root.iterdir() if path.name.lower() == "speakers.txt")
    text = "\n".join(path.read_text("utf-8-sig", errors="replace") for path in tables)
    return {speaker: sex.upper() for speaker, sex in _ID_AND_SEX.findall(text)}
